"""Moving the pixels of one (H, W, 3) image. Points are (x, y), from the top left pixel's centre."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

type Points = tuple[jax.Array, jax.Array]


def grid(image: jax.Array) -> Points:
    """Every pixel's place: x is (1, W) and y is (H, 1)."""
    return jnp.arange(image.shape[1])[None, :], jnp.arange(image.shape[0])[:, None]


def turned(image: jax.Array, degrees: ArrayLike) -> Points:
    """Where each pixel comes from when the image turns anticlockwise about its centre."""
    height, width, _ = image.shape
    centre_x, centre_y = (width - 1) / 2, (height - 1) / 2
    x, y = grid(image)
    # Left to itself, XLA computes these again for every pixel.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))))
    x, y = x - centre_x, y - centre_y
    return cos * x - sin * y + centre_x, sin * x + cos * y + centre_y


def reflected(image: jax.Array, x: jax.Array, y: jax.Array) -> Points:
    """The points, brought inside the image as if its edges were mirrors."""

    def fold(place: jax.Array, last: int) -> jax.Array:
        period = max(2 * last, 1)
        return jnp.minimum(jnp.abs(place - period * jnp.round(place / period).astype(place.dtype)), last)

    return fold(x, image.shape[1] - 1), fold(y, image.shape[0] - 1)


def pixels(image: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The colours at whole-numbered points inside the image."""
    flat = image.reshape(-1, 3)
    return flat.at[y * image.shape[1] + x].get(mode="promise_in_bounds", wrap_negative_indices=False)


def bilinear(image: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The float32 colours at any points inside the image."""
    left, right, top, bottom = (end(v).astype(jnp.int32) for v in (x, y) for end in (jnp.floor, jnp.ceil))
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper, lower = (
        (1 - across) * pixels(image, left, row) + across * pixels(image, right, row) for row in (top, bottom)
    )
    return (1 - down) * upper + down * lower


def nearest(image: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The closest pixels, and black beyond the edges."""
    height, width, _ = image.shape
    x, y = (jnp.floor(v + 0.5).astype(jnp.int32) for v in (x, y))
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return jnp.where(inside[..., None], pixels(image, x * inside, y * inside), 0)
