"""Narrow networks, and one step of them on any mesh."""

import jax
import numpy as np

from alexnet_jax.config import Model, Preprocessing
from alexnet_jax.model.module import AlexNet, weight_shapes
from alexnet_jax.model.variants import build_network
from alexnet_jax.ops.kernels import GPU
from alexnet_jax.parallel.layouts import make_layout
from alexnet_jax.parallel.sharded import Sharded, make_mesh
from alexnet_jax.training.step import Controls, Step

PREPROCESSING = Preprocessing(67, 67, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


def narrow(variant, classes=257, **changes):
    size = 16 if variant == "small" else 67
    changes = {"filters": (8, 8, 8, 8, 16), "units": 48, "image_size": size} | changes
    return build_network(Model(variant, **changes), classes)


def forward(network, params, stats, x):
    return AlexNet(network).apply({"params": params, "batch_stats": stats}, x)


def activations(network, params, stats, x, **options):
    """Every layer's output."""
    _, seen = AlexNet(network, **options).apply({"params": params, "batch_stats": stats}, x, capture_intermediates=True)
    return {node.name: seen["intermediates"][node.name]["__call__"][0] for node in network.nodes}


def make_step(network, layout="replicated", data=1, model=1, wire="float32", backend=GPU, **options):
    placement = make_layout(layout, data, model, wire)
    mesh = make_mesh(jax.devices()[: data * model], placement)
    return Step(Sharded(network, placement, mesh, backend), PREPROCESSING, **options)


def random_weights(step):
    """Every array random, so that no misplaced shard can hide behind zeros or ones."""
    rng = np.random.default_rng(0)

    def draw(x):
        values = rng.normal(0, np.prod(x.shape[:-1]) ** -0.5, x.shape) if x.ndim > 1 else rng.uniform(0.1, 0.5, x.shape)
        return values.astype(np.float32)

    return jax.tree.map(draw, weight_shapes(step.model.network))


def random_batch(network, batch):
    rng = np.random.default_rng(1)
    images = rng.integers(0, 256, (batch, *network.nodes[0].input), np.uint8)
    return images, rng.integers(0, network.classes, batch, np.int32)


def arguments(step, batch, rate=1.0):
    state = jax.tree.map(np.asarray, jax.jit(step.begin)(random_weights(step)))
    controls = Controls(np.uint32(0), np.int32(3), np.float32(rate))
    return state, *random_batch(step.model.network, batch), controls, np.zeros(step.model.mesh.size, bool)


def one_update(step, batch=16, rate=1.0):
    """The loss, and what one step adds to the weights and statistics."""
    state, metrics = step.jitted(*arguments(step, batch, rate))
    return np.asarray(metrics.loss), jax.tree.map(np.subtract, state.weights, random_weights(step))


def assert_close(got, expected, tolerance=1e-5):
    """Relative error of each array."""
    errors = jax.tree.map(lambda a, b: float(np.linalg.norm(a - b) / np.linalg.norm(b)), got, expected)
    assert all(error < tolerance for error in jax.tree.leaves(errors)), errors
