"""The collectives in a layout's program, read from its trace. No device is needed."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from alexnet_jax.model.layers import Network
from alexnet_jax.model.module import weight_shapes
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Tree
from alexnet_jax.ops.kernels import REFERENCE
from alexnet_jax.parallel.layouts import Layout
from alexnet_jax.parallel.sharded import Sharded, make_mesh

# What a device sends with ring algorithms, as a multiple of its operand, among k devices.
SHARES = {
    "psum": lambda k: 2 * (k - 1) / k,
    "pmax": lambda k: 2 * (k - 1) / k,
    "all_gather": lambda k: k - 1,
    "reduce_scatter": lambda k: (k - 1) / k,
    "all_to_all": lambda k: (k - 1) / k,
    "ppermute": lambda k: 1 / k,  # for each pair of a sender and a receiver
}


def collectives(
    network: Network, layout: Layout, batch: int, precision: str
) -> Iterator[tuple[float, tuple[str, ...]]]:
    """For each in a training step: the bytes that the average device sends, and the mesh axes that they cross."""
    sharded = Sharded(network, layout, make_mesh(None, layout), REFERENCE)

    def loss(params: Tree, stats: Tree, x: jax.Array) -> jax.Array:
        training = Training(jax.random.key(0), jnp.arange(batch))
        return sharded.apply(weights._replace(params=params, stats=stats), x, training)[0].sum()

    weights, x = weight_shapes(network), jax.ShapeDtypeStruct((batch, *network.nodes[0].input), precision)
    yield from _within(jax.make_jaxpr(jax.grad(loss))(*weights, x).jaxpr, layout)


def _within(jaxpr: Any, layout: Layout, repeats: int = 1) -> Iterator[tuple[float, tuple[str, ...]]]:
    for equation in jaxpr.eqns:
        options, name = equation.params, equation.primitive.name.removesuffix("_invariant")
        for inner in jaxprs_in_params(options):
            yield from _within(inner, layout, repeats * (options["length"] if name == "scan" else 1))
        if name in SHARES:
            axes = options.get("axes") or options.get("axis_name") or ()
            axes = (axes,) if isinstance(axes, str) else tuple(axes)
            size = sum(operand.aval.size * operand.aval.dtype.itemsize for operand in equation.invars)
            share = SHARES[name](math.prod(getattr(layout, axis) for axis in axes)) * len(options.get("perm", "1"))
            yield repeats * size * share, axes
