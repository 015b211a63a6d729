"""The CPU's kernels, on HWNC maps. Convolutions become matrix products, the one thing that XLA does well there."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from alexnet_jax.ops import reference
from alexnet_jax.ops.product import matmul, reshaped, widened
from alexnet_jax.ops.reference import REACH
from alexnet_jax.ops.spectral import spectral_conv
from alexnet_jax.ops.winograd import TILE, winograd_conv

FEW_CHANNELS = 16  # below this, transforming the result costs more than the plain product


def convolve(x: jax.Array, kernel: jax.Array, stride: int, edges: tuple[int, int], groups: int) -> jax.Array:
    """Chooses the algorithm. Those for a first layer always give float32: bfloat16 is slower and coarser there."""
    if stride > 1 and len(kernel) > stride * (TILE - 2):  # a Winograd tile would give too few outputs
        return jnp.moveaxis(reference.convolve(jnp.moveaxis(x, 2, 0), kernel, stride, edges, groups), 0, 2)
    if groups > 1:
        towers = zip(jnp.split(x, groups, -1), jnp.split(kernel, groups, -1), strict=True)
        return jnp.concatenate([convolve(*tower, stride, edges, 1) for tower in towers], -1)
    if stride > 1:
        return winograd_conv(x, kernel, stride, edges)
    return (_patch_conv if x.shape[-1] < FEW_CHANNELS else spectral_conv)(x, kernel, edges)


def _patch_conv(x: jax.Array, kernel: jax.Array, edges: tuple[int, int]) -> jax.Array:
    """Every window laid out as a column of one matrix. With channels first, that copies long runs."""
    x = widened(x).transpose(3, 0, 1, 2)
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), edges, edges, (0, 0))))
    taps, size = range(len(kernel)), x.shape[1] - len(kernel) + 1
    wide = lax.optimization_barrier(jnp.concatenate([x[:, :, j : j + size] for j in taps]))
    patches = lax.optimization_barrier(jnp.concatenate([wide[:, i : i + size] for i in taps]))
    filters = kernel.reshape(len(patches), -1)
    return reshaped(matmul(patches.reshape(len(patches), -1).T, filters), *patches.shape[1:], -1)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def lrn(x: jax.Array, k: float, scale: float, towers: int) -> jax.Array:
    """The window's sum as five shifted slices of a padded copy, which vectorise where `reduce_window` does not."""
    return _lrn_forward(x, k, scale, towers)[0]


def _padded(x: jax.Array) -> jax.Array:
    """A padded copy in memory, so that the loops which read it need no bounds checks."""
    return lax.optimization_barrier(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(REACH, REACH)]))


def _neighbours(padded: jax.Array, towers: int) -> list[jax.Array]:
    """The five shifted slices, zero beyond a tower's edge. In float32, since bfloat16 would lose a small sum in k."""
    channels = padded.shape[-1] - 2 * REACH
    tower = np.arange(-REACH, channels + REACH) // (channels // towers)
    windows = [np.s_[..., i : i + channels] for i in range(2 * REACH + 1)]
    return [padded[window] * np.float32(tower[window] == tower[windows[REACH]]) for window in windows]


def _terms(padded: jax.Array, k: float, scale: float, towers: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x, base^-0.75 and 1 / base, for base = k + scale × Σ x². Recomputing them is quicker than storing them."""
    near = _neighbours(padded, towers)
    root = lax.rsqrt(k + scale * sum(x * x for x in near))
    return near[REACH], root * lax.sqrt(root), root * root


def _lrn_forward(x: jax.Array, k: float, scale: float, towers: int) -> tuple[jax.Array, jax.Array]:
    padded = _padded(x)
    x, factor, _ = _terms(padded, k, scale, towers)
    return lax.optimization_barrier(((x * factor).astype(padded.dtype), padded))


def _lrn_backward(k: float, scale: float, towers: int, padded: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    padded, g = lax.optimization_barrier((padded, g))
    x, factor, inverse = _terms(padded, k, scale, towers)
    through_base, padded = lax.optimization_barrier(((g * x * factor * inverse).astype(g.dtype), padded))
    x, factor, _ = _terms(padded, k, scale, towers)
    dx = g * factor - 1.5 * scale * x * sum(_neighbours(_padded(through_base), towers))
    return (dx.astype(g.dtype),)


lrn.defvjp(_lrn_forward, _lrn_backward)
