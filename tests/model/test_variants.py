import json
import math
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from alexnet_jax.config import Augment, Model
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import LRN, AverageTo, BatchNorm, Conv, Dense, Network, Pool, Tanh
from alexnet_jax.model.module import AlexNet, init_weights, weight_shapes
from alexnet_jax.model.variants import LRNS, VARIANTS, as_variant, build_network
from alexnet_jax.ops.kernels import CPU, GPU, REFERENCE
from alexnet_jax.parallel.checking import random_weights
from alexnet_jax.training.losses import cross_entropy
from tests.steps import activations, assert_close, forward, make_step, narrow, one_update


def once(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})()


@pytest.mark.parametrize(
    "variant, count", [("paper", 60_965_224), ("caffe", 60_965_224), ("owt", 61_100_840), ("torchvision", 61_100_840)]
)
def test_published_parameter_counts_and_map_sizes(variant, count):
    network = build_network(Model(variant), 1000)
    params, _ = jax.eval_shape(lambda: init_weights(network, jax.random.key(0)))
    assert sum(x.size for x in jax.tree.leaves(params)) == count == sum(node.size for node in network.nodes)
    assert [node.output[0] for node in network.trunk_nodes if node.parameters] == [55, 27, 13, 13, 13]
    assert network.head_nodes[0].input == (9216,)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_table_predicts_every_shape_and_survives_json(variant):
    network = build_network(Model(variant), 10)
    x = jax.ShapeDtypeStruct((16, *network.nodes[0].input), "float32")
    outputs = jax.eval_shape(lambda weights, x: activations(network, *weights, x), weight_shapes(network), x)
    assert {name: y.shape[1:] for name, y in outputs.items()} == {node.name: node.output for node in network.nodes}
    assert Network.from_json(json.loads(json.dumps(network.to_json()))) == network
    assert build_network(Model(), 10, as_variant(network)) == network


@pytest.mark.parametrize("variant", ["paper", "owt", "small"])
def test_the_tuned_kernels_give_laxs_logits(variant):
    network = narrow(variant, filters=(32, 32, 32, 32, 8))
    params, stats = random_weights(network)
    x = np.random.default_rng(0).standard_normal((2, *network.nodes[0].input), np.float32)
    plain = jax.jit(lambda: activations(network, params, stats, x, ops=REFERENCE)["fc8"])()  # each layer in its turn
    for kernels in (CPU, GPU):
        assert_close(
            jax.jit(AlexNet(network, ops=kernels).apply)({"params": params, "batch_stats": stats}, x), plain, 1e-5
        )


def test_options_edit_the_table():
    model = Model("small", activation="tanh", lrn="caffe", pooling="plain", batch_norm=False, towers=2)
    trunk = build_network(model, 10).trunk
    assert trunk[1:4] == (Pool(2, 2), Tanh(), LRN(LRNS["caffe"].k, LRNS["caffe"].scale, towers=2))
    assert not any(isinstance(layer, BatchNorm) for layer in trunk)
    assert not any(isinstance(layer, LRN) for layer in build_network(Model("paper", lrn="none"), 10).trunk)


def test_global_average_pooling_replaces_a_variants_own():
    for variant in ("small", "torchvision"):
        network = build_network(Model(variant, average_to=1), 10)
        assert [node.output for node in network.nodes if isinstance(node.layer, AverageTo)] == [(1, 1, 256)]


def test_too_small_an_image_is_refused():
    with pytest.raises(UserError, match="vanish at conv5_pool"):
        _ = build_network(Model("torchvision", image_size=62), 10).nodes


@pytest.mark.parametrize("loss", ["softmax", "logistic"])
def test_hes_first_loss_is_chance(loss):
    network = narrow("paper", classes=100, loss=loss, units=256)
    x = np.random.default_rng(0).standard_normal((8, *network.nodes[0].input), np.float32)
    logits = once(lambda: forward(network, *init_weights(network, jax.random.key(0)), x))
    chance = math.log(100) + (99 * math.log(101 / 100) if loss == "logistic" else 0)
    assert cross_entropy(logits, {"label": np.arange(8)}, kind=loss).mean() == pytest.approx(chance, abs=0.05)


def test_the_papers_and_pytorchs_initialisations():
    network = narrow("paper", units=128)
    paper, pytorch = once(lambda: [init_weights(network, jax.random.key(0), s)[0] for s in ("paper", "pytorch")])
    assert [name for name in paper if paper[name]["bias"].mean() == 1] == ["conv2", "conv4", "conv5", "fc6", "fc7"]
    assert paper["fc7"]["kernel"].std() == pytest.approx(0.01, rel=0.03)
    assert abs(pytorch["fc7"]["kernel"]).max() == pytest.approx(128**-0.5, rel=0.01)


def test_batch_norm_tracks_unbiased_statistics_of_large_activations():
    network = narrow("small", kernels=(1, 1, 1, 1, 1))
    params, stats = random_weights(network)
    x = 300 + np.random.default_rng(0).standard_normal((3, 16, 16, 3), np.float32)
    apply = partial(AlexNet(network).apply, {"params": params, "batch_stats": stats}, x, True, mutable="batch_stats")
    (pooled, _), (_, seen) = jax.jit(lambda: (apply(until="conv1_pool"), apply(until="conv1_bn")))()
    pooled = np.float64(pooled).reshape(-1, 8)
    batch = {"mean": pooled.mean(0), "var": pooled.var(0, ddof=1)}
    assert_close(seen["batch_stats"]["conv1_bn"], optax.incremental_update(batch, stats["conv1_bn"], 0.1), 1e-5)


@pytest.mark.parametrize("precision, centre, tolerance", [("float32", 0, 1e-5), ("bfloat16", 300, 0.02)])
def test_batch_norm_matches_flaxs_in_value_and_gradient(precision, centre, tolerance):
    network, rng = Network((Conv(3, 1), BatchNorm()), (Dense(2),), 4), np.random.default_rng(0)
    x = (centre + 30 * rng.standard_normal((8, 4, 4, 3), np.float32)).astype(precision)
    weights = {name: 1 + rng.random(3, np.float32) for name in ("scale", "bias")}
    stats = {"mean": np.zeros(3, np.float32), "var": np.ones(3, np.float32)}
    g = rng.standard_normal(x.shape, np.float32)

    def ours(weights, x):
        variables = {"params": {"conv1_bn": weights}, "batch_stats": {"conv1_bn": stats}}
        return AlexNet(network).apply(variables, x, True, after="conv1", until="conv1_bn", mutable="batch_stats")[0]

    def flaxs(weights, x):
        layer = nn.BatchNorm(use_running_average=False, use_fast_variance=False)
        return layer.apply({"params": weights, "batch_stats": stats}, x, mutable="batch_stats")[0]

    def value_and_gradients(function):
        y, pull = jax.vjp(lambda *args: function(*args).astype(np.float32), weights, x)
        return jax.tree.map(lambda array: array.astype(np.float32), (y, pull(g)))

    assert_close(*once(lambda: (value_and_gradients(ours), value_and_gradients(flaxs))), tolerance)


@pytest.mark.parametrize("kernels", [CPU, GPU], ids=["cpu", "gpu"])
def test_bfloat16_gives_the_exact_update_to_its_own_precision(kernels):
    """On a smooth table. With ReLUs and max pooling, the ties that rounding tips would hide any real fault."""
    table = [
        Conv(16, 5, stride=2),
        LRN(2, 0.05),
        Tanh(),
        Conv(16, 3),
        BatchNorm(),
        Tanh(),
        AverageTo(2),
        Dense(16),
        Tanh(),
    ]
    network, still = AlexNet(table, classes=10, image_size=16).network, Augment(flip=False)
    loss, update = one_update(make_step(network, precision="bfloat16", kernels=kernels, augmentation=still))
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(update))
    assert_close((loss, update), exact := one_update(make_step(network, kernels=REFERENCE, augmentation=still)), 0.04)
    assert abs(loss - exact[0]) > 1e-5
