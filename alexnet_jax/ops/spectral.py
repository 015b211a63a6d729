"""Convolution as matrix products, through a real discrete Fourier transform.

On a circle of n points, correlation is a product at each frequency: Y = X · conj(W). Padding makes the circle long
enough that nothing wraps onto an output. Half of a real map's frequencies mirror the others, and a complex product
takes three real ones, so an output costs about 1.5 multiplications for each pair of channels, and not k². See Mathieu,
Henaff and LeCun, "Fast Training of Convolutional Networks through FFTs" (2013).

Maps are (H, W, N, C) and filters (k, k, C, F). Both transforms contract leading axes, and each frequency
is then one (N, C) @ (C, F) product, so nothing is ever transposed. Autodiff gives the backward pass.
"""

from functools import cache

import jax
import numpy as np

from alexnet_jax.ops.product import matmul, reshaped

# A complex product as three real ones: how each plane mixes a real and an imaginary part.
type Planes = tuple[tuple[int, int], ...]
INPUT: Planes = ((1, 0), (0, 1), (1, 1))
FILTER: Planes = ((1, 0), (0, 1), (1, -1))
RESULT: Planes = ((1, -1), (1, 1), (0, 1))


def spectral_conv(x: jax.Array, kernel: jax.Array, edges: tuple[int, int]) -> jax.Array:
    """Stride 1, on square maps. Padding on one side wraps round to serve the other."""
    size = len(x) + sum(edges) - len(kernel) + 1
    circle = max(len(x) + max(edges), size)
    product = matmul(_spectrum(x, circle, 0, INPUT), _spectrum(kernel, circle, -edges[0], FILTER))
    return _image(product, circle, size)


def _spectrum(x: jax.Array, circle: int, shift: int, planes: Planes) -> jax.Array:
    """(H, W, A, B) -> (planes, A, B)."""
    down, along = (matrix.astype(x.dtype) for matrix in _matrices(circle, len(x), shift, planes))
    pairs = matmul(down, reshaped(x, len(x), -1)).reshape(len(along), 2 * len(x), -1)
    return matmul(along, pairs).reshape(-1, *x.shape[2:])


def _image(y: jax.Array, circle: int, size: int) -> jax.Array:
    """(planes, A, B) -> (size, size, A, B): the same matrices, weighted and transposed."""
    down, along = (matrix.astype(y.dtype) for matrix in _matrices(circle, size, 0, RESULT))
    pairs = matmul(along.transpose(0, 2, 1), y.reshape(len(along), 3 * circle, -1))
    return reshaped(matmul(down.T, pairs.reshape(len(down), -1)), size, size, *y.shape[1:])


@cache
def _matrices(n: int, length: int, shift: int, planes: Planes) -> tuple[np.ndarray, np.ndarray]:
    """A 2-D DFT of size n in two stages: down (2 × pairs, length), then along (pairs, 3n, 2 × length).

    Going down a real map leaves a (real, imaginary) pair of rows for each frequency below n / 2.
    """
    angle = 2 * np.pi * np.outer(np.arange(n), np.arange(length) + shift) / n
    re, im = np.cos(angle), -np.sin(angle)
    pairs = (n + 1) // 2
    down = np.stack([re[:pairs], im[:pairs]], 1)
    along = np.einsum("gq,qpvw->vgpw", planes, [[re, -im], [im, re]])  # (frequency, plane, part, length)
    # In the inverse, a frequency also stands for its mirror image, unless it is its own.
    weight = np.where(2 * np.arange(n) % n == 0, 1, 2) / n**2 if planes is RESULT else np.ones(n)
    stages = weight[:pairs, None, None] * along.reshape(3 * n, 2 * length)
    if n % 2 == 0:
        # Frequencies 0 and n / 2 have no imaginary row, so they share a pair and need half a spectrum each.
        down[0, 1] = re[pairs]
        inner = weight[1] * along[1:pairs, :, 0].reshape(-1, length)
        half = np.concatenate([weight[0] * re[[0, pairs]], inner, np.zeros((1, length))])
        stages[0] = np.kron(np.eye(2), half)
    return down.reshape(-1, length), stages
