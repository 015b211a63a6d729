"""Narrow networks, and one step of them on any mesh.

Steps are compared in float64. In float32 some ReLU or pooling window is now and then so near a tie that two
orders of summing tip it different ways, and which it is depends on the processor.
"""

import os
from dataclasses import replace

import jax
import numpy as np

from alexnet_jax.config import Model, Optimizer, Preprocessing
from alexnet_jax.model.module import AlexNet
from alexnet_jax.model.variants import build_network
from alexnet_jax.ops.kernels import GPU
from alexnet_jax.parallel.checking import random_weights
from alexnet_jax.parallel.layouts import make_layout
from alexnet_jax.parallel.sharded import Sharded, make_mesh
from alexnet_jax.training.optimizers import optimizer_factory
from alexnet_jax.training.step import RATES, Controls, Step

PREPROCESSING = Preprocessing(67, 67, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))
SEED = int(os.environ.get("TEST_SEED", 1))  # of the batches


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


def make_step(network, layout="replicated", data=1, model=1, wire=None, kernels=GPU, optimizer=None, **options):
    """By default on the GPU's kernels, which nothing else runs on a CPU."""
    options = {"precision": "float64"} | options
    placement = make_layout(layout, data, model, wire or options["precision"])
    mesh = make_mesh(jax.devices()[: data * model], placement)
    return Step(
        Sharded(network, placement, mesh, kernels),
        PREPROCESSING,
        optimizer_factory(optimizer or Optimizer(), network),
        **options,
    )


def whole(batch, step):
    """The `cut` of inputs that are the batch already."""
    return batch


def random_batch(network, count):
    rng = np.random.default_rng(SEED)
    images = rng.integers(0, 256, (count, *network.nodes[0].input), np.uint8)
    return {"image": images, "label": rng.integers(0, network.classes, count, np.int32)}


def trace(step, count):
    sharding = step.sharded.on(step.sharded.batch)
    shapes = {"image": ((count, *step.sharded.network.nodes[0].input), np.uint8), "label": ((count,), np.int32)}
    return step.trace(whole, {key: jax.ShapeDtypeStruct(*x, sharding=sharding) for key, x in shapes.items()})


def controls(step, rate=1.0):
    return Controls(np.uint32(0), np.full(RATES, rate, np.float32), np.zeros(step.sharded.mesh.size, np.int32))


def take_steps(step, weights, batches, rate=1.0, first=3):
    """The last state, and each step's tally."""
    wide = step.precision == "float64"
    with jax.enable_x64(wide):
        weights = jax.tree.map(lambda x: np.array(x, np.float64 if wide else np.float32), weights)
        state, tallies, jitted = jax.jit(step.begin)(weights, first), [], step.jit(whole)
        state = jax.device_put(state, step.sharded.shardings(state))
        for batch in batches:
            batch = jax.device_put(batch, step.sharded.on(step.sharded.batch))
            state, tally = jitted(state, step.blank_tally(), batch, controls(step, rate))
            tallies.append(jax.device_get(tally))
        return jax.device_get(state), tallies


def one_update(step, count=16, rate=1.0, steps=1):
    """The loss, and what a step adds to the weights and statistics."""
    network = step.sharded.network
    state, tallies = take_steps(step, start := random_weights(network), [random_batch(network, count)] * steps, rate)
    return tallies[-1].loss, jax.tree.map(np.subtract, state.weights, start)


def on_one_device(step):
    return replace(step, sharded=make_step(step.sharded.network, kernels=step.sharded.kernels).sharded, accumulate=1)


def assert_close(got, expected, tolerance=1e-9):
    """Relative error of each array. One that is zero but for rounding is held to the absolute error."""
    errors = jax.tree.map(lambda a, b: float(np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-5)), got, expected)
    assert all(error < tolerance for error in jax.tree.leaves(errors)), errors
