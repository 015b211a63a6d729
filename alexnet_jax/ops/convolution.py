"""Convolution, by the path that suits the back end and the layer."""

import jax
import jax.numpy as jnp
from jax import lax

from alexnet_jax.ops.backend import Backend
from alexnet_jax.ops.product import EXACT, matmul
from alexnet_jax.ops.spectral import spectral_conv

FEW_CHANNELS = 16  # below this, transforming the result costs more than the plain product


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    backend: Backend,
    stride: int,
    edges: tuple[int, int],
    groups: int,
    learning: bool = True,
) -> jax.Array:
    """Square maps in the back end's order; `kernel` is (k, k, channels / groups, filters)."""
    # On a CPU, lax is the quicker for a strided layer, unless its filters need a gradient.
    if backend is Backend.LAX or (stride > 1 and not learning):
        order = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(
            backend.leave(x), kernel, (stride, stride), (edges, edges), None, None, order, groups, precision=EXACT
        )
        return x if backend is Backend.LAX else lax.optimization_barrier(backend.enter(x))
    if groups > 1:
        towers = zip(jnp.split(x, groups, -1), jnp.split(kernel, groups, -1), strict=True)
        return jnp.concatenate([convolve(*tower, backend, stride, edges, 1) for tower in towers], -1)
    if stride > 1:
        x, kernel, edges = *_space_to_depth(x, kernel, stride, edges), (0, 0)
    return (_patch_conv if x.shape[-1] < FEW_CHANNELS else spectral_conv)(x, kernel, edges)


def _space_to_depth(
    x: jax.Array, kernel: jax.Array, stride: int, edges: tuple[int, int]
) -> tuple[jax.Array, jax.Array]:
    """The same convolution at stride 1: 11×11 at stride 4 on 3 channels is 3×3 on 48."""
    taps = -(-len(kernel) // stride)
    cells = (len(x) + sum(edges) - len(kernel)) // stride + taps

    def blocks(a: jax.Array, before: int, count: int) -> jax.Array:
        """(A, H, W, C) -> (H / stride, W / stride, A, stride × stride × C)."""
        padding = (before, count * stride - before - a.shape[1], 0)
        a = lax.pad(a, jnp.zeros((), a.dtype), [(0, 0, 0), padding, padding, (0, 0, 0)])
        # Alone, the transposition copies runs of stride × C. Fused with its neighbours, it moves single values.
        a = lax.optimization_barrier(a).reshape(len(a), count, stride, count, -1)
        return lax.optimization_barrier(a.transpose(1, 3, 0, 2, 4).reshape(count, count, len(a), -1))

    return blocks(x.transpose(2, 0, 1, 3), edges[0], cells), blocks(kernel.transpose(3, 0, 1, 2), 0, taps).swapaxes(
        2, 3
    )


def _patch_conv(x: jax.Array, kernel: jax.Array, edges: tuple[int, int]) -> jax.Array:
    """Every window laid out as a column of one matrix. With channels first, that copies long runs."""
    x = lax.optimization_barrier(jnp.pad(x.transpose(3, 0, 1, 2), ((0, 0), edges, edges, (0, 0))))
    taps, size = range(len(kernel)), x.shape[1] - len(kernel) + 1
    wide = lax.optimization_barrier(jnp.concatenate([x[:, :, j : j + size] for j in taps]))
    patches = lax.optimization_barrier(jnp.concatenate([wide[:, i : i + size] for i in taps]))
    filters = kernel.reshape(len(patches), -1)
    return matmul(patches.reshape(len(patches), -1).T, filters).reshape(*patches.shape[1:], -1)
