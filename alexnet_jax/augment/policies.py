"""AutoAugment (Cubuk et al., 2019): each image gets one of 25 learned pairs of operations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from alexnet_jax.augment.operations import (
    autocontrast,
    brightness,
    colour,
    contrast,
    equalize,
    invert,
    posterize,
    rotate,
    sharpness,
    shear_x,
    shear_y,
    solarize,
    translate_x,
    translate_y,
)

type Choice = tuple[Callable[[jax.Array, jax.Array], jax.Array], float, int]  # operation, chance, magnitude to 9
type Policy = tuple[tuple[Choice, Choice], ...]

POLICIES: dict[str, Policy] = {
    "imagenet": (
        ((posterize, 0.4, 8), (rotate, 0.6, 9)),
        ((solarize, 0.6, 5), (autocontrast, 0.6, 0)),
        ((equalize, 0.8, 0), (equalize, 0.6, 0)),
        ((posterize, 0.6, 7), (posterize, 0.6, 6)),
        ((equalize, 0.4, 0), (solarize, 0.2, 4)),
        ((equalize, 0.4, 0), (rotate, 0.8, 8)),
        ((solarize, 0.6, 3), (equalize, 0.6, 0)),
        ((posterize, 0.8, 5), (equalize, 1.0, 0)),
        ((rotate, 0.2, 3), (solarize, 0.6, 8)),
        ((equalize, 0.6, 0), (posterize, 0.4, 6)),
        ((rotate, 0.8, 8), (colour, 0.4, 0)),
        ((rotate, 0.4, 9), (equalize, 0.6, 0)),
        ((equalize, 0.0, 0), (equalize, 0.8, 0)),
        ((invert, 0.6, 0), (equalize, 1.0, 0)),
        ((colour, 0.6, 4), (contrast, 1.0, 8)),
        ((rotate, 0.8, 8), (colour, 1.0, 2)),
        ((colour, 0.8, 8), (solarize, 0.8, 7)),
        ((sharpness, 0.4, 7), (invert, 0.6, 0)),
        ((shear_x, 0.6, 5), (equalize, 1.0, 0)),
        ((colour, 0.4, 0), (equalize, 0.6, 0)),
        ((equalize, 0.4, 0), (solarize, 0.2, 4)),
        ((solarize, 0.6, 5), (autocontrast, 0.6, 0)),
        ((invert, 0.6, 0), (equalize, 1.0, 0)),
        ((colour, 0.6, 4), (contrast, 1.0, 8)),
        ((equalize, 0.8, 0), (equalize, 0.6, 0)),
    ),
    "cifar": (
        ((invert, 0.1, 0), (contrast, 0.2, 6)),
        ((rotate, 0.7, 2), (translate_x, 0.3, 9)),
        ((sharpness, 0.8, 1), (sharpness, 0.9, 3)),
        ((shear_y, 0.5, 8), (translate_y, 0.7, 9)),
        ((autocontrast, 0.5, 0), (equalize, 0.9, 0)),
        ((shear_y, 0.2, 7), (posterize, 0.3, 7)),
        ((colour, 0.4, 3), (brightness, 0.6, 7)),
        ((sharpness, 0.3, 9), (brightness, 0.7, 9)),
        ((equalize, 0.6, 0), (equalize, 0.5, 0)),
        ((contrast, 0.6, 7), (sharpness, 0.6, 5)),
        ((colour, 0.7, 7), (translate_x, 0.5, 8)),
        ((equalize, 0.3, 0), (autocontrast, 0.4, 0)),
        ((translate_y, 0.4, 3), (sharpness, 0.2, 6)),
        ((brightness, 0.9, 6), (colour, 0.2, 8)),
        ((solarize, 0.5, 2), (invert, 0.0, 0)),
        ((equalize, 0.2, 0), (autocontrast, 0.6, 0)),
        ((equalize, 0.2, 0), (equalize, 0.6, 0)),
        ((colour, 0.9, 9), (equalize, 0.6, 0)),
        ((autocontrast, 0.8, 0), (solarize, 0.2, 8)),
        ((brightness, 0.1, 3), (colour, 0.7, 0)),
        ((solarize, 0.4, 5), (autocontrast, 0.9, 0)),
        ((translate_y, 0.9, 9), (translate_y, 0.7, 9)),
        ((autocontrast, 0.9, 0), (solarize, 0.8, 3)),
        ((equalize, 0.8, 0), (invert, 0.1, 0)),
        ((translate_y, 0.7, 9), (autocontrast, 0.9, 0)),
    ),
}


def auto_augment(images: jax.Array, keys: jax.Array, policy: Policy) -> jax.Array:
    """uint8 (N, H, W, 3) and a key for each -> the same."""
    operations = list(dict.fromkeys(operation for pair in policy for operation, _, _ in pair))
    table = [[(operations.index(operation), *rest) for operation, *rest in pair] for pair in policy]

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Two indices into `operations`, past its end to do nothing, and two levels."""
        pick, uniform, sign = jnp.split(jax.random.uniform(key, (5,)), (1, 3))
        index, probability, magnitude = jnp.array(table)[(pick[0] * len(policy)).astype(int)].T
        level = jnp.where(sign < 0.5, -magnitude, magnitude) / 9
        return jnp.where(uniform < probability, index.astype(int), len(operations)), level

    def apply(image: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        index, level = step
        return jax.lax.switch(index, [*operations, lambda image, _: image], image, level), None

    def both(example: tuple[jax.Array, tuple[jax.Array, jax.Array]]) -> jax.Array:
        return jax.lax.scan(apply, *example)[0]

    # A CPU takes one image at a time, and runs only the chosen branch. On an accelerator each branch would
    # be a trip to the host, so there every operation runs on the whole batch.
    examples = images, jax.vmap(draw)(keys)
    return jax.lax.map(both, examples) if jax.default_backend() == "cpu" else jax.vmap(both)(examples)
