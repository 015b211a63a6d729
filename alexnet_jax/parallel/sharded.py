"""A network on a mesh: the trunk and the head under shard_map, taking and giving global arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

from alexnet_jax.model.layers import Network, Node
from alexnet_jax.model.modules import Head, Part, Training, Trunk
from alexnet_jax.model.trained import Tree
from alexnet_jax.ops.backend import Backend
from alexnet_jax.parallel.layouts import Replicated, Rounds

type Prepare = Callable[[jax.Array, jax.Array], jax.Array]  # a device's images and their places -> inputs


def make_mesh(devices: Sequence[Any], layout: Replicated) -> Mesh:
    """Neighbours in `devices` share the dense layers, so the model axis stays inside a host where it fits."""
    grid = np.array(devices).reshape(layout.data, layout.model)
    return Mesh(grid, ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto))


@dataclass(frozen=True)
class Sharded:
    network: Network
    layout: Replicated
    mesh: Mesh
    backend: Backend

    def on(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    @property
    def batch(self) -> P:
        return P(self.layout.batch_axes)

    def specs(self, tree: Any) -> Any:
        """For parameters, or anything that holds trees of their shape, such as an optimizer's state."""
        nodes = {node.name: node for node in self.network.nodes}

        def spec(path: tuple[Any, ...], _: Any) -> P:
            layer, name = (getattr(part, "key", None) for part in (None, None, *path)[-2:])
            return self.layout.spec(nodes[layer], str(name)) if layer in nodes else P()

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(self.on, self.specs(tree))

    def trunk(
        self, params: Tree, stats: Tree, images: jax.Array, prepare: Prepare, training: Training | None = None
    ) -> tuple[jax.Array, Tree]:
        """Features, and the trunk's new statistics. Left to itself, XLA would gather the batch for groups."""
        module = Trunk(self.network, self.layout, backend=self.backend)
        places = training.places if training else jax.numpy.arange(len(images))
        inputs = jax.shard_map(prepare, mesh=self.mesh, in_specs=self.batch, out_specs=self.batch)(images, places)
        specs = self.batch, self.layout.features
        return self._apply(module, self.network.trunk_nodes, self.layout.wire, specs, params, stats, inputs, training)

    def head(
        self, params: Tree, stats: Tree, features: jax.Array, training: Training | None = None, turn: int | None = None
    ) -> tuple[jax.Array, Tree]:
        """Logits (of one round's examples, given a `turn`), and the head's new statistics."""
        layout = replace(self.layout, only=turn) if isinstance(self.layout, Rounds) else self.layout
        module, specs = Head(self.network, layout), (layout.features, P(layout.real("data", "model")))
        return self._apply(module, self.network.head_nodes, "float32", specs, params, stats, features, training)

    def _apply(
        self,
        module: Part,
        nodes: tuple[Node, ...],
        gradient_wire: str,
        specs: tuple[P, P],
        params: Tree,
        stats: Tree,
        x: jax.Array,
        training: Training | None,
    ) -> tuple[jax.Array, Tree]:
        params, stats = (own(nodes, tree) for tree in (params, stats))
        in_specs = self.specs(params), self.specs(stats), specs[0], P()

        @jax.shard_map(mesh=self.mesh, in_specs=in_specs, out_specs=(specs[1], self.specs(stats)))
        def local(params: Tree, stats: Tree, x: jax.Array, training: Training | None) -> tuple[jax.Array, Tree]:
            params = jax.tree.map(
                lambda p, spec: _copy(p, self.layout.copies(spec), gradient_wire), params, in_specs[0]
            )
            y, changed = module.apply({"params": params, "stats": stats}, x, training, mutable="stats")
            return y, changed["stats"]

        return local(params, stats, x, training)


def own(nodes: tuple[Node, ...], tree: Tree) -> Tree:
    """The part of a tree that belongs to these layers."""
    return {node.name: tree[node.name] for node in nodes if node.name in tree}


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _copy(param: jax.Array, axes: tuple[str, ...], wire: str) -> jax.Array:
    """Each device's own copy of a parameter. Their gradients are summed here: once, and not as spectra."""
    return lax.pcast(param, axes, to="varying")


_copy.defvjp(
    lambda param, axes, wire: (_copy(param, axes, wire), None),
    lambda axes, wire, _, gradient: (lax.psum(gradient.astype(wire), axes).astype(gradient.dtype),),
)
