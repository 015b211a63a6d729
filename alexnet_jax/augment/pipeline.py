"""The augmentations that a config asks for, in order."""

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.config import Augment


def augment(images: jax.Array, keys: jax.Array, config: Augment, pca: np.ndarray | jax.Array) -> jax.Array:
    """uint8 (N, H, W, 3) and a key for each -> the same shape, from 0 to 255."""

    def one(image: jax.Array, key: jax.Array) -> jax.Array:
        flip, shift, colour = jax.random.split(key, 3)
        if config.flip:
            image = jnp.where(jax.random.bernoulli(flip), image[:, ::-1], image)
        if reach := config.translate:
            top, left = jax.random.randint(shift, (2,), 0, 2 * reach + 1)
            padded = jnp.pad(image, ((reach, reach), (reach, reach), (0, 0)), mode="reflect")
            image = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
        if config.pca_noise:
            image = image + 255 * config.pca_noise * (pca * jax.random.normal(colour, (3,))).sum(1)
        return image

    return jax.vmap(one)(images, keys)
