"""Max pooling with a gradient that needs no scatter, and adaptive average pooling."""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from alexnet_jax.ops.product import EXACT


def max_pool(x: jax.Array, size: int, stride: int, padding: int, axis: int) -> jax.Array:
    """Over `axis` and the next. As in lax, a tie's gradient goes to the window's first maximum."""
    return _max_pool(x, size, stride, padding, axis, x.shape[axis])


def _pad(x: jax.Array, axis: int, rows: tuple[int, int], columns: tuple[int, int], value: float) -> jax.Array:
    edges = [(0, 0, 0)] * x.ndim
    edges[axis : axis + 2] = (*rows, 0), (*columns, 0)
    return lax.pad(x, jnp.array(value, x.dtype), edges)


def _windows(x: jax.Array, size: int, stride: int, padding: int, axis: int) -> list[jax.Array]:
    """For each place in the window, in reading order, its value in every window."""
    span = (x.shape[axis] + padding - size) // stride * stride + 1
    reached = (0, max(0, span + size - 1 - x.shape[axis]))
    x = _pad(x, axis, reached, reached, -np.inf)
    return [
        lax.slice_in_dim(lax.slice_in_dim(x, i, i + span, stride, axis), j, j + span, stride, axis + 1)
        for i, j in itertools.product(range(size), repeat=2)
    ]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4, 5))
def _max_pool(x: jax.Array, size: int, stride: int, padding: int, axis: int, side: int) -> jax.Array:
    return reduce(jnp.maximum, _windows(x, size, stride, padding, axis))


def _forward(x: jax.Array, size: int, stride: int, padding: int, axis: int, side: int) -> tuple[jax.Array, jax.Array]:
    best, *others = _windows(x, size, stride, padding, axis)
    winner = jnp.zeros_like(best, jnp.int8)
    for place, value in enumerate(others, 1):
        best, winner = jnp.maximum(best, value), jnp.where(value > best, jnp.int8(place), winner)
    return lax.optimization_barrier((best, winner))  # or XLA keeps the whole map, to find the winners again


def _backward(
    size: int, stride: int, padding: int, axis: int, side: int, winner: jax.Array, g: jax.Array
) -> tuple[jax.Array]:
    """Each phase of the stride (even rows and odd columns, say) is summed apart; then they are interleaved."""
    cells, count = -(-side // stride), g.shape[axis]

    def share(i: int, j: int) -> jax.Array:
        rows, columns = ((k // stride, cells - count - k // stride) for k in (i, j))
        return _pad(jnp.where(winner == size * i + j, g, 0), axis, rows, columns, 0)

    taps = [range(phase, size, stride) for phase in range(stride)]
    phases = [[sum(share(i, j) for i in rows for j in columns) for columns in taps] for rows in taps]
    phases = lax.optimization_barrier(phases)  # fused with the reshape below, the sums are not vectorised
    dx = jnp.stack([jnp.stack(row, axis + 2) for row in phases], axis + 1)
    dx = dx.reshape(*g.shape[:axis], cells * stride, cells * stride, *g.shape[axis + 2 :])
    return (_pad(dx, axis, (0, side - cells * stride), (0, side - cells * stride), 0),)


_max_pool.defvjp(_forward, _backward)


def average_to(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Averages over PyTorch's adaptive windows, along `axis` and the next."""
    side = x.shape[axis]
    if side == size:
        return x
    for along in (axis, axis + 1):
        x = jnp.moveaxis(jnp.tensordot(averaging(side, size).astype(x.dtype), x, (1, along), precision=EXACT), 0, along)
    return x


def averaging(side: int, size: int) -> np.ndarray:
    cell, pixel = np.ogrid[:size, :side]
    inside = (pixel >= cell * side // size) & (pixel < -(-(cell + 1) * side // size))
    return inside / inside.sum(1, keepdims=True)
