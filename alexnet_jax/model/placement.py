"""What the model asks of whoever has spread it over devices."""

import jax
import jax.numpy as jnp

from alexnet_jax.model.layers import Node
from alexnet_jax.ops.product import matmul


class Placement:
    """Everything on one device. A layout overrides what it changes."""

    towers = 1  # devices that share a map's channels

    def all_channels(self, x: jax.Array) -> jax.Array:
        return x

    def with_neighbours(self, x: jax.Array, reach: int) -> jax.Array:
        """`x` with `reach` more channels on each side. Called only when the channels are shared."""
        raise NotImplementedError

    def dense(self, x: jax.Array, kernel: jax.Array, first: bool, last: bool) -> jax.Array:
        return matmul(x, kernel)

    def batch_mean(self, x: jax.Array, node: Node) -> jax.Array:
        """From this device's mean over its examples to the mean over all."""
        return x

    def examples(self, count: int, node: Node) -> jax.Array:
        """Which examples of the batch a device's `count` rows of the node's output are."""
        return jnp.arange(count)

    def units(self, count: int, node: Node) -> jax.Array:
        """Which of the node's units, or channels, a device's `count` are."""
        return jnp.arange(count)
