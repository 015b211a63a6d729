"""`check_layout`: whether a layout computes what one device computes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.config import Mesh
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import Network
from alexnet_jax.model.module import AlexNet, weight_shapes
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Tree, Weights
from alexnet_jax.ops.kernels import REFERENCE
from alexnet_jax.parallel import cluster
from alexnet_jax.parallel.layouts import Layout
from alexnet_jax.parallel.planner import candidates
from alexnet_jax.parallel.sharded import Sharded, make_mesh

TOLERANCE = 1e-8
NARROW = AlexNet("small", classes=7, image_size=8, filters=(4,) * 4 + (8,), units=16, towers=2)


def check_layout(layout: str | type[Layout], model: AlexNet = NARROW, *, devices: int = 4) -> float:
    """Compare a layout's logits, gradients and batch statistics with one device's, on each mesh that it allows.

    It computes in float64, where no ReLU or pooling window tips the other way by rounding. On a CPU the devices are
    simulated, so call this before JAX has started, or start it with as many.

    Args:
      layout: a layout's name, or a subclass of `Layout`.
      model: by default a narrow one, with groups, batch norm and dropout.
      devices: how many to spread it over.

    Returns:
      The largest relative error. One that rounding does not explain raises a `UserError` that names the array.
    """
    if len(found := cluster.start(cpu_devices=devices)) < devices:
        raise UserError(f"JAX has started with {len(found)} device(s), not {devices}. Use a new Python process.")
    network, batch, worst = model.network, 2 * devices**2, 0.0
    with jax.enable_x64(True):
        expected = _results(network, Layout(wire="float64"), found, batch)
        for plan in candidates(network, Mesh(layout), devices, batch, "float64"):  # type: ignore[arg-type]
            for name, got in _results(network, plan.layout, found, batch).items():
                # Some gradients are zero but for rounding, such as a bias's before batch norm.
                error = float(np.linalg.norm(got - expected[name]) / max(np.linalg.norm(expected[name]), 1e-3))
                if not error < TOLERANCE:
                    raise UserError(f"On the mesh {plan}, {name} and one device's differ by {error:.1e} of their norm.")
                worst = max(worst, error)
    return worst


def random_weights(network: Network, dtype: Any = np.float32) -> Weights:
    """Every array random, so that no misplaced shard can hide behind zeros or ones."""
    rng = np.random.default_rng(0)

    def draw(x: jax.ShapeDtypeStruct) -> np.ndarray:
        values = (
            rng.normal(0, math.prod(x.shape[:-1]) ** -0.5, x.shape) if x.ndim > 1 else rng.uniform(0.1, 0.5, x.shape)
        )
        return values.astype(dtype)

    return jax.tree.map(draw, weight_shapes(network))


def _results(network: Network, layout: Layout, devices: list[Any], batch: int) -> dict[str, np.ndarray]:
    sharded = Sharded(network, layout, make_mesh(devices[: layout.data * layout.model], layout), REFERENCE)
    weights, rng = random_weights(network, np.float64), np.random.default_rng(1)
    x, direction = rng.normal(size=(batch, *network.nodes[0].input)), rng.normal(size=(batch, network.classes))

    def loss(params: Tree, x: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        training = Training(jax.random.key(0), jnp.arange(batch))
        logits, stats = sharded.apply(weights._replace(params=params), x, training)
        return (logits * direction).sum(), {"the logits": logits, "the statistic": stats}

    grads, outputs = jax.jit(jax.grad(loss, has_aux=True), out_shardings=sharded.on(jax.P()))(weights.params, x)
    leaves = [*jax.tree.leaves_with_path(outputs), *jax.tree.leaves_with_path({"the gradient of": grads})]
    return {jax.tree_util.keystr(path, simple=True, separator=" "): np.asarray(array) for path, array in leaves}
