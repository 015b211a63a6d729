"""The matrix product, and the few array operations that the kernels share."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

EXACT = jax.lax.Precision.HIGHEST  # float32 means float32, not a GPU's TF32


def matmul(a: ArrayLike, b: ArrayLike) -> jax.Array:
    return jnp.matmul(a, b, precision=EXACT)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32, unless its type is wider."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def reshaped(x: jax.Array, *shape: int) -> jax.Array:
    """A reshape that XLA does not fuse into the loop on either side, which could then not be vectorised."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).reshape(shape))
