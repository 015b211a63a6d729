"""Local response normalisation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from alexnet_jax.ops.product import matmul

REACH = 2  # channels on each side


def _neighbourhood(x: jax.Array, towers: int) -> jax.Array:
    """Each channel summed with its neighbours in the same tower, as a product with a banded matrix."""
    channels = x.shape[-1]
    i, j = np.ogrid[:channels, :channels]
    band = (abs(i - j) <= REACH) & (i * towers // channels == j * towers // channels)
    return matmul(x.reshape(-1, channels), band.astype(x.dtype)).reshape(x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def lrn(x: jax.Array, k: float, scale: float, towers: int) -> jax.Array:
    """x / (k + scale × Σ x²)^0.75 along the last axis."""
    return _forward(x, k, scale, towers)[0]


def _factor(squares: jax.Array, k: float, scale: float) -> tuple[jax.Array, jax.Array]:
    """base^-0.75 and base^-1, in float32: bfloat16 would round a small sum away beside k."""
    root = lax.rsqrt(k + scale * squares.astype(jnp.float32))
    return root * lax.sqrt(root), root * root


def _forward(x: jax.Array, k: float, scale: float, towers: int) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    squares = _neighbourhood(x * x, towers)
    return (x * _factor(squares, k, scale)[0]).astype(x.dtype), (x, squares)


def _backward(
    k: float, scale: float, towers: int, saved: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array]:
    x, squares = saved
    factor, inverse = _factor(squares, k, scale)
    pull = _neighbourhood((g * x * factor * inverse).astype(x.dtype), towers)
    return ((g * factor - 1.5 * scale * x * pull).astype(x.dtype),)


lrn.defvjp(_forward, _backward)
