"""AutoAugment's operations on one uint8 (H, W, 3) image, as torchvision applies them to a Pillow image.

Each takes a `level` from -1 to 1: the policy's magnitude over nine, with a random sign.
"""

import jax
import jax.numpy as jnp

from alexnet_jax.augment.geometry import grid, nearest, turned

Array = jax.Array


def shear_x(image: Array, level: Array) -> Array:
    x, y = grid(image)
    return nearest(image, x + 0.3 * level * (y + 0.5), y)


def shear_y(image: Array, level: Array) -> Array:
    x, y = grid(image)
    return nearest(image, x, y + 0.3 * level * (x + 0.5))


def translate_x(image: Array, level: Array) -> Array:
    x, y = grid(image)
    return nearest(image, x - jnp.trunc(150 / 331 * image.shape[1] * level), y)


def translate_y(image: Array, level: Array) -> Array:
    x, y = grid(image)
    return nearest(image, x, y - jnp.trunc(150 / 331 * image.shape[0] * level))


def rotate(image: Array, level: Array) -> Array:
    return nearest(image, *turned(image, 30 * level))


def brightness(image: Array, level: Array) -> Array:
    return _enhance(image, jnp.zeros(()), level)


def colour(image: Array, level: Array) -> Array:
    return _enhance(image, _grey(image)[..., None], level)


def contrast(image: Array, level: Array) -> Array:
    return _enhance(image, jnp.floor(_grey(image).sum() / (image.size // 3) + 0.5), level)


def sharpness(image: Array, level: Array) -> Array:
    wide = image.astype(jnp.int32)
    columns = wide[:-2] + wide[1:-1] + wide[2:]
    total = columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:] + 4 * wide[1:-1, 1:-1]
    blurred = image.at[1:-1, 1:-1].set(((total + 6) // 13).astype(jnp.uint8))  # the border stays sharp
    return _enhance(image, blurred, level)


def posterize(image: Array, level: Array) -> Array:
    lost_bits = jnp.round(4 * jnp.abs(level)).astype(jnp.uint8)
    return image >> lost_bits << lost_bits


def solarize(image: Array, level: Array) -> Array:
    threshold = 255 * (1 - jnp.abs(level)) - 0.01  # so that rounding cannot lift a whole number
    return jnp.where(image >= threshold, ~image, image)


def invert(image: Array, level: Array) -> Array:
    return ~image


def autocontrast(image: Array, level: Array) -> Array:
    """Stretch each channel to the whole range."""
    low, high = image.min(0).min(0).astype(jnp.int32), image.max(0).max(0).astype(jnp.int32)
    values = jnp.arange(256)[:, None]
    return _look_up(image, jnp.where(high > low, (values - low) * 255 // (high - low), values))


def equalize(image: Array, level: Array) -> Array:
    """Flatten each channel's histogram."""
    counts = jnp.zeros(256 * 3, jnp.int32).at[_entries(image)].add(1, mode="promise_in_bounds").reshape(256, 3)
    below = jnp.cumsum(counts, axis=0) - counts
    step = jnp.where(counts > 0, below, 0).max(0) // 255  # the brightest value's own pixels do not count
    return _look_up(image, jnp.where(step > 0, (below + step // 2) // step, jnp.arange(256)[:, None]))


def _grey(image: Array) -> Array:
    """ITU-R 601 luma, in 16-bit fixed point."""
    red, green, blue = (image[..., channel].astype(jnp.int32) for channel in range(3))
    return (19595 * red + 38470 * green + 7471 * blue + 2**15) >> 16


def _enhance(image: Array, dull: Array, level: Array) -> Array:
    """Move away from `dull`, or towards it if the level is negative."""
    dull = dull.astype(jnp.float32)
    return jnp.clip(dull + (1 + 0.9 * level) * (image - dull), 0, 255).astype(jnp.uint8)


def _entries(image: Array) -> Array:
    """Each value's place in a flattened (256, 3) table."""
    return 3 * image.astype(jnp.uint32) + jnp.arange(3, dtype=jnp.uint32)


def _look_up(image: Array, table: Array) -> Array:
    return jnp.clip(table, 0, 255).astype(jnp.uint8).ravel().at[_entries(image)].get(mode="promise_in_bounds")
