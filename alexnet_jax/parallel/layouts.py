"""The layouts: where each parameter lives, and every collective that moves an activation.

The mesh is (data, model). The methods run inside shard_map, so they see one device's part of each array:

    K  devices on the model axis      b  examples of this device      n = K·b  examples of its model group
    F  features from the trunk        U  units of a hidden layer      C  classes
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from alexnet_jax.model.layers import CLASSIFIER, Node
from alexnet_jax.model.placement import Placement
from alexnet_jax.ops.product import matmul


@dataclass(frozen=True)
class Layout(Placement):
    """The base of every layout: a mesh's shape, with the batch split over all of it and every weight everywhere."""

    data: int = 1  # devices along each axis
    model: int = 1
    wire: str = "float32"  # the type in which activations travel

    def nontrivial(self, *axes: str) -> tuple[str, ...]:
        """The axes that have more than one device. XLA would copy an array to sum it over an axis of one."""
        return tuple(axis for axis in axes if getattr(self, axis) > 1)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """What the images are split over."""
        return self.nontrivial("data", "model")

    def output_spec(self, node: Node) -> P:
        """Where a layer's output lives."""
        return P(self.nontrivial("data", "model") if node.name == CLASSIFIER else self.batch_axes)

    def copies(self, spec: P) -> tuple[str, ...]:
        """The axes along which an array with this spec is repeated."""
        return self.nontrivial(*(axis for axis in ("data", "model") if axis not in spec))

    def spec(self, node: Node, name: str) -> P:
        """Where a layer's parameter or statistic lives."""
        return P()

    def batch_mean(self, x: jax.Array, node: Node) -> jax.Array:
        return lax.pmean(x, self.copies(self.spec(node, "mean")))

    def examples(self, count: int, node: Node) -> jax.Array:
        return _numbers(count, self.output_spec(node)[0])

    def units(self, count: int, node: Node) -> jax.Array:
        spec = self.output_spec(node)
        return _numbers(count, spec[-1] if len(spec) > len(node.output) else None)

    def send(self, collective: Callable[..., jax.Array], x: jax.Array, **options: object) -> jax.Array:
        """A collective of `jax.lax` over the model axis, in the wire's type."""
        return collective(x.astype(self.wire), "model", **options).astype(x.dtype)


@dataclass(frozen=True)
class Replicated(Layout):
    """Plain data parallelism, the baseline: every device has every weight, and only gradients travel."""


@dataclass(frozen=True)
class Hybrid(Layout):
    """Dense layers split over `model`. Every hidden activation is (n, U/K); layouts differ in the way there."""

    hidden_kernel: ClassVar[P] = P(None, "model")

    def hidden_product(self, x: jax.Array, kernel: jax.Array, first: bool) -> jax.Array:
        """(b, F) if `first`, else (n, U/K) -> (n, U/K)."""
        raise NotImplementedError

    def by_units(self, x: jax.Array) -> jax.Array:
        return self.send(lax.all_to_all, x, split_axis=1, concat_axis=0, tiled=True)  # (b, F) -> (n, F/K)

    def dense(self, x: jax.Array, kernel: jax.Array, first: bool, last: bool) -> jax.Array:
        if not last:
            return self.hidden_product(x, kernel, first)
        # The classifier is split by its inputs, so any class count works and each device gets its own logits.
        partial = matmul(self.by_units(x) if first else x, kernel)  # (n, U/K) @ (U/K, C)
        return self.send(lax.psum_scatter, partial, tiled=True)  # (b, C)

    def spec(self, node: Node, name: str) -> P:
        if node.name == CLASSIFIER:
            return P("model") if name == "kernel" else P()
        if not node.hidden:
            return P()
        return self.hidden_kernel if name == "kernel" else P("model")

    def output_spec(self, node: Node) -> P:
        return P(self.nontrivial("data"), "model") if node.hidden else super().output_spec(node)


@dataclass(frozen=True)
class Column(Hybrid):
    """The paper's scheme (a): every device gathers every example, and owns some output units."""

    def hidden_product(self, x: jax.Array, kernel: jax.Array, first: bool) -> jax.Array:
        x = self.send(lax.all_gather, x, axis=0 if first else 1, tiled=True)  # (n, F) or (n, U)
        return matmul(x, kernel)  # @ (·, U/K)


@dataclass(frozen=True)
class ByRow(Hybrid):
    """Every device owns some input units, so the widest activation is exchanged and never gathered."""

    hidden_kernel = P("model")

    def hidden_product(self, x: jax.Array, kernel: jax.Array, first: bool) -> jax.Array:
        partial = matmul(self.by_units(x) if first else x, kernel)  # (n, ·/K) @ (·/K, U)
        return self.send(lax.psum_scatter, partial, scatter_dimension=1, tiled=True)  # (n, U/K)


@dataclass(frozen=True)
class Rounds(Column):
    """`column`, with the features sent in rounds. No round's transfer waits for another's product."""

    only: int | None = None  # run just this round, for an update after each

    def schedule(self, b: int) -> np.ndarray:
        """(rounds, examples): which of the group's n examples each round carries."""
        raise NotImplementedError

    def receive(self, x: jax.Array, turn: int) -> jax.Array:
        """(b, F) -> that round's examples, on every device."""
        raise NotImplementedError

    def hidden_product(self, x: jax.Array, kernel: jax.Array, first: bool) -> jax.Array:
        if not first:
            return super().hidden_product(x, kernel, first)
        if self.only is not None:
            return matmul(self.receive(x, self.only), kernel)  # (b, U/K)
        schedule = self.schedule(len(x))
        products = jnp.concatenate([matmul(self.receive(x, turn), kernel) for turn in range(len(schedule))])
        return products[np.argsort(schedule, axis=None)]  # (n, U/K), in the batch's order

    def examples(self, count: int, node: Node) -> jax.Array:
        numbers = super().examples(count, node)
        return jnp.asarray(self.round_examples(count))[numbers] if node.hidden and self.only is not None else numbers

    def round_examples(self, b: int) -> np.ndarray:
        """The global batch's examples in round `only`, in the order of that round's logits."""
        return (self.model * b * np.arange(self.data)[:, None] + self.schedule(b)[self.only]).ravel()


@dataclass(frozen=True)
class Broadcast(Rounds):
    """Scheme (b): in each round one device sends all of its examples."""

    def schedule(self, b: int) -> np.ndarray:
        return np.arange(self.model * b).reshape(self.model, b)

    def receive(self, x: jax.Array, turn: int) -> jax.Array:
        k, x = self.model, jnp.where(lax.axis_index("model") == turn, x, 0)
        for holders in (2**i for i in range((k - 1).bit_length())):  # each holder passes it on: 1, 2, 4, …
            pairs = [((turn + i) % k, (turn + i + holders) % k) for i in range(min(holders, k - holders))]
            x += self.send(lax.ppermute, x, perm=pairs)
        return x  # (b, F)


@dataclass(frozen=True)
class Exchange(Rounds):
    """Scheme (c): in each round every device sends 1/K of its examples (fewer rounds if K does not divide b)."""

    def schedule(self, b: int) -> np.ndarray:
        rounds = math.gcd(b, self.model)
        return np.arange(self.model * b).reshape(self.model, rounds, -1).swapaxes(0, 1).reshape(rounds, -1)

    def receive(self, x: jax.Array, turn: int) -> jax.Array:
        share = jnp.split(x, len(self.schedule(len(x))))[turn]  # (b/K, F)
        return self.send(lax.all_gather, share, tiled=True)  # (b, F)


@dataclass(frozen=True)
class Towers(Column):
    """2012: both devices see the same examples, and each has half of every layer's filters or units."""

    towers = 2

    @property
    def batch_axes(self) -> tuple[str, ...]:
        return self.nontrivial("data")

    def output_spec(self, node: Node) -> P:
        return super().output_spec(node) if node.in_head else P(self.batch_axes, None, None, "model")

    def all_channels(self, x: jax.Array) -> jax.Array:
        return self.send(lax.all_gather, x, axis=3, tiled=True)  # for conv3, and for the head

    def with_neighbours(self, x: jax.Array, reach: int) -> jax.Array:
        """Caffe's LRN runs across the towers' edge, so the channels beside it cross too."""
        below = self.send(lax.ppermute, x[..., -reach:], perm=[(0, 1)])  # zeros on the first tower
        above = self.send(lax.ppermute, x[..., :reach], perm=[(1, 0)])  # zeros on the second
        return jnp.concatenate([below, x, above], -1)

    def by_units(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), 2, -1)[:, lax.axis_index("model")]  # (n, F) -> (n, F/2)

    def hidden_product(self, x: jax.Array, kernel: jax.Array, first: bool) -> jax.Array:
        return matmul(x, kernel) if first else super().hidden_product(x, kernel, first)  # (n, F) is here already

    def spec(self, node: Node, name: str) -> P:
        if node.in_head:
            return super().spec(node, name)
        return P(None, None, None, "model") if name == "kernel" else P("model")


LAYOUTS: dict[str, type[Layout]] = {
    "replicated": Replicated,
    "row": ByRow,
    "column": Column,
    "exchange": Exchange,
    "broadcast": Broadcast,
    "towers": Towers,
}


def make_layout(kind: str | type[Layout], data: int, model: int, wire: str) -> Layout:
    """With nobody to share the dense layers, every layout is `replicated`."""
    return (Replicated if model == 1 else LAYOUTS[kind] if isinstance(kind, str) else kind)(data, model, wire)


def _numbers(count: int, axes: tuple[str, ...] | str | None) -> jax.Array:
    """The global numbers of this device's `count` items, of an axis that is split over `axes`."""
    return count * (lax.axis_index(axes) if axes else 0) + jnp.arange(count)
