"""A strided convolution as matrix products, by Winograd's method on small tiles.

Cut into cells of stride × stride pixels, 11×11 at stride 4 on 3 channels is 3×3 at stride 1 on 48. A tile of
7×7 cells then gives 5×5 outputs for 49 products, not 225. On a map this wide, a Fourier transform costs more.

Convolving is multiplying polynomials, and a product of degree 6 is fixed by its values at 7 points. With V(n) the
matrix that evaluates n coefficients at those points, the transpose of that product is the correlation
y = V(5)ᵀ [V(3) w ⊙ V(7)⁻ᵀ x], and its Kronecker square is the same in two dimensions. See Lavin and Gray,
"Fast Algorithms for Convolutional Neural Networks" (2015).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from alexnet_jax.ops.product import matmul, reshaped, widened

TILE = 7  # cells a side. The relative error is 2e-6, against 8e-7 at six


def winograd_conv(x: jax.Array, kernel: jax.Array, stride: int, edges: tuple[int, int]) -> jax.Array:
    """Square maps (H, W, N, C), and filters (k, k, C, F) that span at most TILE cells. All is in float32."""
    batch, filters = x.shape[2], kernel.shape[3]
    size, taps = (len(x) + sum(edges) - len(kernel)) // stride + 1, -(-len(kernel) // stride)
    step = TILE - taps + 1  # outputs of a tile, and so the distance between tiles
    count = -(-size // step)

    cells = _cells(x.transpose(2, 0, 1, 3), stride, edges[0], step * count + taps - 1)  # (H, W, D, N)
    places, depth = np.arange(TILE)[:, None] + step * np.arange(count), cells.shape[2]
    windows = places[:, None, :, None, None] * len(cells) + places[None, :, None, None, :]
    tiles = cells.reshape(-1, batch)[windows * depth + jnp.arange(depth)[:, None]]  # (7, 7, count, D, count, N)
    kernel = _cells(kernel.transpose(3, 0, 1, 2), stride, 0, taps)  # (taps, taps, D, F)

    # One product for each point and each row of tiles: a whole map's would not fit the cache.
    tiles = matmul(np.linalg.inv(_values(TILE)).T, reshaped(tiles, TILE**2, -1)).reshape(TILE**2 * count, depth, -1)
    kernel = matmul(_values(taps).repeat(count, 0), kernel.reshape(taps**2, -1)).reshape(-1, depth, filters)
    y = matmul(_values(step).T, matmul(tiles.mT, kernel).reshape(TILE**2, -1))
    y = reshaped(y, step, step, count, count, batch, filters).transpose(2, 0, 3, 1, 4, 5)
    return y.reshape(count * step, count * step, batch, filters)[:size, :size]


def _cells(x: jax.Array, stride: int, before: int, count: int) -> jax.Array:
    """(A, H, W, C) -> (count, count, D = stride × stride × C, A), with zeros beyond the edges."""
    padding = (before, count * stride - before - x.shape[1], 0)
    x = widened(x)
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), padding, padding, (0, 0, 0)])
    # Fused with its neighbours, the transposition moves single values.
    x = lax.optimization_barrier(x).reshape(len(x), count, stride, count, -1)
    return lax.optimization_barrier(x.transpose(1, 3, 2, 4, 0).reshape(count, count, -1, len(x)))


def _values(terms: int) -> np.ndarray:
    """From a polynomial's terms × terms coefficients to its TILE × TILE values.

    The points are evenly spaced directions, (cos, sin), which round less than the customary 0, ±1, ±2, ….
    """
    angle, power = np.pi * np.arange(TILE)[:, None] / TILE, np.arange(terms)
    line = np.sin(angle) ** power * np.cos(angle) ** power[::-1]
    return np.kron(line, line)
