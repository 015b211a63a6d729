"""A network on a mesh: its layers under shard_map, taking and giving global arrays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from alexnet_jax.model.layers import Custom, Network, Node
from alexnet_jax.model.module import AlexNet
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Tree, Weights
from alexnet_jax.ops.kernels import Kernels
from alexnet_jax.parallel.layouts import Layout, Replicated, Rounds

AXES, AXIS_TYPES = ("data", "model"), (AxisType.Auto, AxisType.Auto)


def make_mesh(devices: Sequence[Any] | None, layout: Layout) -> Any:
    """Neighbours in `devices` share the dense layers, so the model axis stays inside a host where it fits.

    Without devices, a mesh that a program can be traced on.
    """
    shape = layout.data, layout.model
    if devices is None:
        return AbstractMesh(shape, AXES, AXIS_TYPES)
    return Mesh(np.array(devices).reshape(shape), AXES, AXIS_TYPES)


@dataclass(frozen=True)
class Sharded:
    network: Network
    layout: Layout
    mesh: Mesh
    kernels: Kernels | None = None  # None: the back end's, for the batch that a device gets

    @classmethod
    def on_devices(cls, network: Network, devices: Sequence[Any]) -> "Sharded":
        """Plain data parallelism."""
        return cls(network, layout := Replicated(len(devices)), make_mesh(devices, layout))

    def on(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def replicate(self, array: Any) -> jax.Array:
        """On every device, from a copy that every process has."""
        return jax.make_array_from_process_local_data(self.on(P()), np.asarray(array))

    @property
    def batch(self) -> P:
        return P(self.layout.batch_axes)

    def specs(self, tree: Any) -> Any:
        """For weights, or anything that holds trees of their shape, such as an optimizer's state.

        An array with a variable's shape, and with its name in its path, gets its spec. Any other is replicated.
        """
        nodes = {node.name: node for node in self.network.nodes if not isinstance(node.layer, Custom)}

        def spec(path: tuple[Any, ...], x: Any) -> P:
            keys = [str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)]
            for layer, name in itertools.pairwise(keys):
                if (node := nodes.get(layer)) and (node.parameters | node.statistics).get(name) == x.shape:
                    return self.layout.spec(node, name)
            return P()

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(self.on, self.specs(tree))

    def apply(
        self,
        weights: Weights,
        x: jax.Array,
        training: Training | None = None,
        *,
        after: str | None = None,
        until: str | None = None,
        turn: int | None = None,
    ) -> tuple[jax.Array, Tree]:
        """The output of the layers that follow `after`, up to and with `until`, and their new statistics.

        Given a `turn`, the head takes only that round's examples.
        """
        layout = replace(self.layout, only=turn) if isinstance(self.layout, Rounds) else self.layout
        stats: Tree = {}
        stretches = itertools.groupby(
            self.network.between(after, until), lambda n: (n.in_head, type(n.layer) is Custom)
        )
        for (_, custom), stretch in stretches:
            nodes = tuple(stretch)
            part = Weights(subtree(nodes, weights.params), subtree(nodes, weights.stats))
            run = partial(self._run, after, nodes[-1].name)
            if custom:  # on the global batch: inside, it would get one device's statistics and a repeated mask
                x, changed = run(AlexNet(self.network), part, x, training)
            else:
                module = AlexNet(self.network, ops=self.kernels, placement=layout)
                x, changed = self._on_each_device(partial(run, module), after, nodes, part, x, training)
            stats, after = stats | changed, nodes[-1].name
        return x, stats

    @staticmethod
    def _run(
        after: str | None, until: str, module: AlexNet, weights: Weights, x: jax.Array, training: Training | None
    ) -> tuple[jax.Array, Tree]:
        rngs = None
        if training and training.key is not None:  # for a user's layers. Flax falls back on "params" for any name
            rngs = {"params": jax.random.fold_in(training.key, 2**30 + training.example_ids[0])}
        y, changed = module.apply(
            weights.variables, x, training or False, after=after, until=until, rngs=rngs, mutable="batch_stats"
        )
        return y, changed["batch_stats"]

    def _on_each_device(
        self, run: Any, after: str | None, nodes: tuple[Node, ...], weights: Weights, *inputs: Any
    ) -> tuple[jax.Array, Tree]:
        """Left to itself, XLA would give a grouped convolution the whole batch."""
        layout, specs = self.layout, self.specs(weights)
        x_spec = layout.output_spec(self.network.between(None, after)[-1]) if after else self.batch
        wire = None if nodes[0].in_head else layout.wire

        @jax.shard_map(
            mesh=self.mesh, in_specs=(specs, x_spec, P()), out_specs=(layout.output_spec(nodes[-1]), specs.stats)
        )
        def local(weights: Weights, *inputs: Any) -> tuple[jax.Array, Tree]:
            params = jax.tree.map(lambda p, spec: _copy(p, layout.copies(spec), wire), weights.params, specs.params)
            return run(weights._replace(params=params), *inputs)

        return local(weights, *inputs)


def subtree(nodes: Sequence[Node], tree: Tree) -> Tree:
    """The part of a tree that belongs to these layers."""
    return {node.name: tree[node.name] for node in nodes if node.name in tree}


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _copy(param: jax.Array, axes: tuple[str, ...], wire: str | None) -> jax.Array:
    """Each device's own copy of a parameter. The copies' gradients are summed here, in the type `wire`.

    Autodiff would sum them where they are first used, which on a CPU is after their larger Fourier transform.
    """
    return lax.pcast(param, axes, to="varying")


_copy.defvjp(
    lambda param, axes, wire: (_copy(param, axes, wire), None),
    lambda axes, wire, _, g: (lax.psum(g.astype(wire or g.dtype), axes).astype(g.dtype),),
)
