"""Every layout computes what one device computes."""

import itertools
from functools import cache

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from alexnet_jax import AlexNet, BatchNorm, Conv, Dense, Dropout, Hybrid, Pool, ReLU, UserError, check_layout
from alexnet_jax.config import Augment, Optimizer
from alexnet_jax.model.module import normalise
from alexnet_jax.model.sublayers import Training
from alexnet_jax.ops.kernels import CPU, GPU, REFERENCE
from alexnet_jax.parallel.checking import random_weights
from tests.steps import PREPROCESSING, assert_close, controls, make_step, narrow, one_update, random_batch, whole

NETWORKS = {
    "grouped": narrow("paper"),
    "ungrouped": narrow("torchvision"),
    "caffe": narrow("caffe"),
    "batch_norm": narrow("small", head="bottleneck", towers=2),
    "linear": narrow("paper", head="linear"),
    "deep": AlexNet(
        [
            [Conv(4, 3), BatchNorm(), BatchNorm(), ReLU(), Dropout(0.3), Conv(4, 3, groups=2), Pool(2, 2)],
            [Dense(8), ReLU(), Dense(8), Dropout(0.3), Dense(4), ReLU()],
        ],
        classes=5,
        image_size=4,
    ).network,
    "flax": AlexNet(
        [
            [Conv(4, 3), nn.BatchNorm(), ReLU(), nn.Dropout(0.3), Conv(4, 3), Pool(2, 2), nn.LayerNorm()],
            [Dense(8), nn.LayerNorm(), ReLU(), nn.Dropout(0.3), nn.Dense(12), nn.BatchNorm(), Dense(8)],
        ],
        classes=5,
        image_size=4,
    ).network,
}
MESHES = [(1, 2), (1, 4), (1, 8)]
SLOW = pytest.mark.slow


@cache
def on_one_device(name):
    """In plain lax, so that each comparison checks the GPU's kernels too."""
    return one_update(make_step(NETWORKS[name], kernels=REFERENCE))


def cases():
    """Each layout on each mesh. The quick suite takes each layout and each mesh from those."""
    for i, layout in enumerate(["replicated", "column", "row", "broadcast", "exchange"]):
        yield "grouped", layout, (2, 4)
        for j, mesh in enumerate(MESHES):
            yield pytest.param(("grouped", "ungrouped")[(i + j) % 2], layout, mesh, marks=[] if i == j else SLOW)
        yield pytest.param("batch_norm", layout, (2, 2), marks=[] if layout == "exchange" else SLOW)
    yield from [("grouped", "towers", (1, 2)), ("caffe", "towers", (4, 2)), ("batch_norm", "towers", (2, 2))]
    yield from [("linear", "column", (2, 4)), ("linear", "towers", (2, 2))]
    yield from [
        ("deep", "row", (2, 2)),
        ("deep", "towers", (2, 2)),
        ("flax", "row", (1, 4)),
        ("flax", "column", (2, 2)),
    ]


@pytest.mark.parametrize("name, layout, mesh", list(cases()), ids=str)
def test_layout_gives_the_single_device_update(name, layout, mesh):
    chex.assert_devices_available(8, "cpu", not_less_than=True)
    assert_close(one_update(make_step(NETWORKS[name], layout, *mesh)), on_one_device(name))


@pytest.mark.parametrize("layout, mesh", [("row", (2, 4)), pytest.param("towers", (2, 2), marks=SLOW)], ids=str)
def test_the_cpus_kernels_give_it_too(layout, mesh):
    assert_close(one_update(make_step(NETWORKS["grouped"], layout, *mesh, kernels=CPU)), on_one_device("grouped"))


@pytest.mark.parametrize("layout", ["broadcast", "row"])
def test_a_model_axis_of_three(layout):
    network = narrow("small", filters=(8, 8, 8, 8, 12))
    assert_close(one_update(make_step(network, layout, 2, 3), 12), one_update(make_step(network), 12))


def test_accumulation_gives_the_whole_batchs_update():
    assert_close(one_update(make_step(NETWORKS["grouped"], "row", 2, 2, accumulate=2)), on_one_device("grouped"))


def test_bfloat16_on_the_wire_only_rounds():
    network = narrow("paper", activation="tanh")  # whose head has no ties to tip
    loss, update = one_update(make_step(network, "row", 2, 2, wire="bfloat16"))
    exact = one_update(make_step(network))
    assert_close((loss, update), exact, 0.02)
    assert abs(loss - exact[0]) > 1e-7


def mixup(batch, key):
    share, labels = jax.random.beta(key, 1.0, 1.0), jax.nn.one_hot(batch["label"], 5)
    mixed = {name: share * x + (1 - share) * x[::-1] for name, x in {"image": batch["image"], "label": labels}.items()}
    return mixed | {"share": share}


@pytest.mark.parametrize("name, accumulate", [("flax", 1), ("plain", 2)])
def test_a_transform_sees_the_global_batch(name, accumulate):
    network = NETWORKS.get(name) or AlexNet([Conv(4, 3), ReLU(), Dense(8)], classes=5, image_size=4).network
    expected = one_update(make_step(network, transform=mixup))
    assert_close(one_update(make_step(network, "row", 2, 2, transform=mixup, accumulate=accumulate)), expected)
    assert abs(expected[0] - one_update(make_step(network))[0]) > 1e-4


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=4),
        optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, 0.9, accumulator_dtype=jnp.bfloat16)),
        optax.MultiSteps(optax.lamb(0.1), 2),
    ],
    ids=["factored", "clipped, bfloat16", "multi-step"],
)
def test_optaxs_optimizers_give_the_single_device_update(optimizer):
    network = AlexNet([Conv(4, 3), ReLU(), Dense(8), ReLU(), Dense(12)], classes=5, image_size=4).network
    got, expected = (
        one_update(make_step(network, *mesh, optimizer=optimizer), steps=2) for mesh in (("row", 2, 2), ())
    )
    assert_close(got, expected, 1e-6)  # some keep parts of their state in float32
    assert np.abs(got[1].params["fc6"]["kernel"]).max() > 1e-5


class Gathered(Hybrid):
    """A user's layout, whose hidden layers fetch all of their input."""

    def hidden_product(self, x, kernel, first):
        return self.send(lax.all_gather, x, axis=0 if first else 1, tiled=True) @ kernel


class Shuffled(Gathered):
    def hidden_product(self, x, kernel, first):
        return super().hidden_product(x[::-1] if first else x, kernel, first)


def test_a_users_layout_is_checked_against_one_device():
    model = AlexNet([Conv(4, 3), BatchNorm(), Dense(8), Dropout(0.5), Dense(8)], classes=5, image_size=4)
    assert 0 < check_layout(Gathered, model) < 1e-10
    with pytest.raises(UserError, match="On the mesh Shuffled 1×4, the logits and one device's differ"):
        check_layout(Shuffled, model)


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
    batch, start = random_batch(network, 16), jax.tree.map(np.float64, random_weights(network).params)

    @jax.enable_x64(True)
    def loss(params, examples):
        x = normalise(batch["image"][examples], PREPROCESSING).astype(float)
        return jax.device_get(plain_loss(params, x, batch["label"][examples], examples))

    @jax.jit
    @jax.value_and_grad
    def plain_loss(params, x, labels, examples):
        training = Training(jax.random.fold_in(jax.random.key(0), 3), examples)
        logits = AlexNet(network, ops=GPU).apply({"params": params}, x, training)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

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
    step = make_step(network := NETWORKS["deep"], "row", 2, 4, precision="float32", optimizer=optax.sgd(0.1, 0.9))
    before = jax.device_put(step.begin(random_weights(network)), step.sharded.shardings(step.state_shapes))
    after, _ = step.jit(whole)(before, step.blank_tally(), random_batch(network, 16), controls(step))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, step.state_shapes)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding, after, step.state_shapes)))
    assert before.weights.params["fc6"]["kernel"].is_deleted()
    for tree in (after.weights.params, after.optimizer["all"][0].trace):
        chex.assert_shape(tree["fc7"]["kernel"].addressable_shards[0].data, (2, 8))
        chex.assert_shape(tree["fc8"]["kernel"].addressable_shards[0].data, (1, 5))
    assert after.weights.params["conv2"]["kernel"].is_fully_replicated
