"""The GPU's kernels, on NHWC maps. These exact forms were timed on an H100, and equivalent ones were a tenth slower."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from alexnet_jax.ops import reference
from alexnet_jax.ops.product import widened

COLOURS = 3


def convolve(x: jax.Array, kernel: jax.Array, stride: int, edges: tuple[int, int], groups: int) -> jax.Array:
    """cuDNN, which has no fast kernel for three channels. So an image is cut into cells of stride × stride pixels.

    11×11 at stride 4 on 3 channels is then 3×3 at stride 1 on 64. XLA fuses that with the flip and the normalisation.
    """
    if x.shape[-1] > COLOURS or groups > 1:
        return reference.convolve(x, kernel, stride, edges, groups)
    taps = -(-len(kernel) // stride)
    count = (x.shape[1] + sum(edges) - len(kernel)) // stride + taps
    kernel = _space_to_depth(kernel.transpose(3, 0, 1, 2), stride, 0, taps).transpose(1, 2, 3, 0)
    return reference.convolve(_space_to_depth(x, stride, edges[0], count), kernel, 1, (0, 0), 1)


def _space_to_depth(x: jax.Array, stride: int, before: int, count: int) -> jax.Array:
    """(N, H, W, 3) -> (N, count, count, stride × stride × channels). Channels of zeros make that a multiple of 8."""
    channels = 8 if stride % 2 else 4
    edge = (before, stride * count - before - x.shape[1], 0)
    x = lax.pad(x, jnp.zeros((), x.dtype), ((0, 0, 0), edge, edge, (0, channels - x.shape[-1], 0)))
    return x.reshape(len(x), count, stride, count, -1).transpose(0, 1, 3, 2, 4).reshape(len(x), count, count, -1)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def lrn(x: jax.Array, k: float, scale: float, towers: int) -> jax.Array:
    """Nothing is padded, and only the input is kept for the backward pass."""
    wide, factor, _ = _terms(x, k, scale, towers)
    return (wide * factor).astype(x.dtype)


def _terms(x: jax.Array, k: float, scale: float, towers: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x, base^-0.75 and 1 / base, for base = k + scale × Σ x²."""
    x = widened(x)
    root = lax.rsqrt(k + scale * reference.window_sum(x * x, towers))
    return x, root * lax.sqrt(root), root * root


def _lrn_forward(x: jax.Array, k: float, scale: float, towers: int) -> tuple[jax.Array, jax.Array]:
    return lax.optimization_barrier(lrn(x, k, scale, towers)), x


def _lrn_backward(k: float, scale: float, towers: int, x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    x, g = lax.optimization_barrier((x, g))
    wide, factor, inverse = _terms(x, k, scale, towers)
    through_base = reference.window_sum(g * wide * factor * inverse, towers)
    return ((g * factor - 1.5 * scale * wide * through_base).astype(g.dtype),)


lrn.defvjp(_lrn_forward, _lrn_backward)
