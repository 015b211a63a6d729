"""Every layout computes what one device computes."""

import itertools
from functools import cache

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from alexnet_jax.config import Augment, Optimizer
from alexnet_jax.model.modules import Head, Training, Trunk, normalise
from alexnet_jax.ops.backend import Backend
from tests.steps import (
    PREPROCESSING,
    arguments,
    assert_close,
    make_step,
    narrow,
    one_update,
    random_batch,
    random_weights,
)

NETWORKS = {
    "grouped": narrow("paper"),
    "ungrouped": narrow("torchvision"),
    "caffe": narrow("caffe"),
    "batch_norm": narrow("small", head="bottleneck", towers=2),
    "linear": narrow("paper", head="linear"),
}
MESHES = [(1, 1), (1, 2), (1, 4), (1, 8), (2, 4)]
SLOW = pytest.mark.slow


@cache
def on_one_device(name, backend=Backend.LAX):
    return one_update(make_step(NETWORKS[name], backend=backend))


def cases():
    """The whole grid; the quick suite takes each layout and each mesh from it."""
    for i, layout in enumerate(["replicated", "column", "row", "broadcast", "exchange"]):
        for j, mesh in enumerate(MESHES):
            yield pytest.param("grouped", layout, mesh, marks=[] if mesh == (2, 4) else SLOW)
            yield pytest.param("ungrouped", layout, mesh, marks=[] if j == (i + 1) % 4 else SLOW)
        yield pytest.param("batch_norm", layout, (2, 2), marks=[] if layout == "exchange" else SLOW)
    yield from [("grouped", "towers", (1, 2)), ("caffe", "towers", (4, 2)), ("batch_norm", "towers", (2, 2))]
    yield from [("linear", "column", (2, 4)), ("linear", "towers", (2, 2))]


@pytest.mark.parametrize("name, layout, mesh", list(cases()), ids=str)
def test_layout_gives_the_single_device_update(name, layout, mesh):
    chex.assert_devices_available(8, "cpu", not_less_than=True)
    assert_close(one_update(make_step(NETWORKS[name], layout, *mesh)), on_one_device(name))


@pytest.mark.parametrize("layout, mesh", [("row", (2, 4)), pytest.param("towers", (2, 2), marks=SLOW)], ids=str)
def test_the_tuned_trunk_agrees_across_meshes(layout, mesh):
    step = make_step(NETWORKS["grouped"], layout, *mesh, backend=Backend.MATRIX)
    assert_close(one_update(step), on_one_device("grouped", Backend.MATRIX))


@pytest.mark.parametrize("layout", ["broadcast", "row"])
def test_a_model_axis_of_three(layout):
    network = narrow("small", filters=(8, 8, 8, 8, 12))
    assert_close(one_update(make_step(network, layout, 2, 3), 12), one_update(make_step(network), 12))


def test_accumulation_gives_the_whole_batchs_update():
    assert_close(one_update(make_step(NETWORKS["grouped"], "row", 2, 2, accumulate=2)), on_one_device("grouped"))


def test_bfloat16_on_the_wire_only_rounds():
    loss, update = one_update(make_step(NETWORKS["grouped"], "row", 2, 2, wire="bfloat16"))
    assert_close((loss, update), on_one_device("grouped"), 0.1)
    assert loss != on_one_device("grouped")[0]


@pytest.mark.parametrize(
    "layout, rounds",
    [
        ("broadcast", [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]),
        ("exchange", [[0, 1, 4, 5, 8, 9, 12, 13], [2, 3, 6, 7, 10, 11, 14, 15]]),
    ],
)
def test_updates_after_every_round_match_a_plain_loop(layout, rounds):
    network, optimizer = NETWORKS["ungrouped"], Optimizer(weight_decay=0)
    step = make_step(network, layout, 2, 2, optimizer=optimizer, augmentation=Augment(flip=False), round_rate=0.25)
    (images, labels), start = random_batch(network, 16), random_weights(step).params
    key = jax.random.fold_in(jax.random.key(0), 3)

    @jax.jit
    @jax.value_and_grad
    def loss(params, examples):
        features = Trunk(network).apply({"params": params}, normalise(jnp.array(images)[examples], PREPROCESSING))
        logits = Head(network).apply({"params": params}, features, Training(key, examples, frozenset()))
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(labels)[examples]).mean()

    params, velocity, losses = jax.tree.map(np.copy, start), jax.tree.map(np.zeros_like, start), []
    for examples in rounds:
        value, grads = loss(params, np.array(examples))
        losses.append(value)
        for layer, name in itertools.product(params, ("kernel", "bias")):
            if layer.startswith("fc"):
                velocity[layer][name] = 0.9 * velocity[layer][name] + grads[layer][name]
                params[layer][name] -= 0.25 * velocity[layer][name]
            else:
                velocity[layer][name] += grads[layer][name] / len(rounds)
    params |= {k: jax.tree.map(np.subtract, params[k], velocity[k]) for k in params if k.startswith("conv")}

    got_loss, got = one_update(step)
    assert_close((got_loss, got.params), (np.mean(losses), jax.tree.map(np.subtract, params, start)))


def test_state_is_sharded_as_declared_and_donated():
    step = make_step(NETWORKS["grouped"], "row", 2, 4)
    state, *rest = arguments(step, 16)
    before = jax.device_put(state, step.model.shardings(state))
    after, _ = step.jitted(before, *rest)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, step.state_shapes)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding, after, step.state_shapes)))
    assert before.weights.params["fc6"]["kernel"].is_deleted()
    for tree in (after.weights.params, after.optimizer["head"][1].trace):
        chex.assert_shape(tree["fc7"]["kernel"].addressable_shards[0].data, (12, 48))
        chex.assert_shape(tree["fc8"]["kernel"].addressable_shards[0].data, (12, 257))
    assert after.weights.params["conv2"]["kernel"].is_fully_replicated
