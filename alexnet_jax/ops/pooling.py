"""Max pooling with a gradient that needs no scatter, and adaptive average pooling."""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from alexnet_jax.ops.product import EXACT, widened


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
    x = widened(_pad(x, axis, reached, reached, -np.inf))  # a CPU would round bfloat16 after each comparison
    return [
        lax.slice_in_dim(lax.slice_in_dim(x, i, i + span, stride, axis), j, j + span, stride, axis + 1)
        for i, j in itertools.product(range(size), repeat=2)
    ]


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4, 5))
def _max_pool(x: jax.Array, size: int, stride: int, padding: int, axis: int, side: int) -> jax.Array:
    return reduce(jnp.maximum, _windows(x, size, stride, padding, axis)).astype(x.dtype)


def _place_type(size: int) -> np.dtype:
    """The smallest signed integer that can number the places in a window."""
    return np.min_scalar_type(-(size**2))


def _forward(x: jax.Array, size: int, stride: int, padding: int, axis: int, side: int) -> tuple[jax.Array, jax.Array]:
    best, *others = _windows(x, size, stride, padding, axis)
    winner = jnp.zeros_like(best, _place_type(size))
    for place, value in enumerate(others, 1):
        best, winner = jnp.maximum(best, value), jnp.where(value > best, winner.dtype.type(place), winner)
    # Without the barrier XLA keeps the whole map, to find the winners again.
    return lax.optimization_barrier((best.astype(x.dtype), winner))


def _backward(
    size: int, stride: int, padding: int, axis: int, side: int, winner: jax.Array, g: jax.Array
) -> tuple[jax.Array]:
    """A gather, not a scatter: each input sums the gradients of the few windows in which it was the maximum."""
    cells, count, reach = -(-side // stride), g.shape[axis], (size - 1) // stride
    edges = (reach, cells - count)
    padded = lax.optimization_barrier([_pad(a, axis, edges, edges, 0) for a in (winner, g)])

    def share(up: int, left: int) -> jax.Array:
        """From the window so many cells up and to the left, as (…, cells, stride, cells, stride, …)."""
        rows, columns = (stride * back + np.arange(stride) for back in (up, left))
        place = np.where((rows[:, None] < size) & (columns < size), size * rows[:, None] + columns, -1)
        place = place.astype(winner.dtype).reshape(stride, 1, stride, *[1] * (g.ndim - axis - 2))
        part = (*[slice(None)] * axis, *(slice(reach - back, reach - back + cells) for back in (up, left)))
        won, gradient = (jnp.expand_dims(a[part], (axis + 1, axis + 3)) for a in padded)
        return jnp.where(won == place, widened(gradient), 0)

    dx = reduce(jnp.add, itertools.starmap(share, itertools.product(range(reach + 1), repeat=2)))
    dx = dx.astype(g.dtype).reshape(*g.shape[:axis], cells * stride, cells * stride, *g.shape[axis + 2 :])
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
