"""The matrix product that everything else is made of."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

EXACT = jax.lax.Precision.HIGHEST  # float32 means float32, not a GPU's TF32


def matmul(a: ArrayLike, b: ArrayLike) -> jax.Array:
    return jnp.matmul(a, b, precision=EXACT)
