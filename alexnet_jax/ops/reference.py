"""Each kernel in plain lax, on NHWC maps: what the tuned ones must equal, in value and gradient."""

import jax
import numpy as np
from jax import lax

from alexnet_jax.ops.product import EXACT, widened

REACH = 2  # LRN's channels on each side


def convolve(x: jax.Array, kernel: jax.Array, stride: int, edges: tuple[int, int], groups: int) -> jax.Array:
    """Square maps, padded by `edges` before and after. `kernel` is (k, k, channels / groups, filters)."""
    order = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, (edges,) * 2, None, None, order, groups, precision=EXACT)


def max_pool(x: jax.Array, size: int, stride: int, padding: int, axis: int) -> jax.Array:
    """Over `axis` and the next, with `padding` after each. A tie's gradient goes to the window's first maximum."""
    window, strides, edges = [1] * x.ndim, [1] * x.ndim, [(0, 0)] * x.ndim
    for along in (axis, axis + 1):
        window[along], strides[along], edges[along] = size, stride, (0, padding)
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, edges)


def lrn(x: jax.Array, k: float, scale: float, towers: int) -> jax.Array:
    """Local response normalisation: x / (k + scale × Σ x²)^0.75 along the last axis, within each tower."""
    wide = widened(x)
    return (wide / (k + scale * window_sum(wide * wide, towers)) ** 0.75).astype(x.dtype)


def window_sum(x: jax.Array, towers: int) -> jax.Array:
    """Each channel plus its neighbours in the same tower."""
    apart = x.reshape(*x.shape[:-1], towers, -1) if towers > 1 else x
    window = (1,) * (apart.ndim - 1) + (2 * REACH + 1,)
    return lax.reduce_window(apart, 0.0, lax.add, window, (1,) * apart.ndim, "SAME").reshape(x.shape)
