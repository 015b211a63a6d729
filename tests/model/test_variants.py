import json
import math

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from alexnet_jax.config import Model
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import LRN, AverageTo, BatchNorm, Conv, Dense, Network, Pool, Tanh
from alexnet_jax.model.modules import Training, Trunk, activations, init_variables, weight_shapes
from alexnet_jax.model.variants import LRNS, VARIANTS, as_variant, build_network
from alexnet_jax.ops.backend import Backend
from tests.steps import assert_close, forward, make_step, narrow, one_update, random_weights


def once(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})()


@pytest.mark.parametrize(
    "variant, count", [("paper", 60_965_224), ("caffe", 60_965_224), ("owt", 61_100_840), ("torchvision", 61_100_840)]
)
def test_published_parameter_counts_and_map_sizes(variant, count):
    network = build_network(Model(variant), 1000)
    params, _ = jax.eval_shape(lambda: init_variables(network, jax.random.key(0)))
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
def test_the_tuned_trunk_gives_laxs_features(variant):
    network = narrow(variant, filters=(32, 32, 32, 32, 8))
    params, stats = random_weights(make_step(network))
    x = np.random.default_rng(0).standard_normal((2, *network.nodes[0].input), np.float32)
    ours, plain = (
        jax.jit(Trunk(network, backend=backend).apply)({"params": params, "stats": stats}, x)
        for backend in (Backend.MATRIX, Backend.LAX)
    )
    assert_close(ours, plain)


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
    logits = once(lambda: forward(network, *init_variables(network, jax.random.key(0)), x))
    chance = math.log(100) + (99 * math.log(101 / 100) if loss == "logistic" else 0)
    assert make_step(network).fit(logits, np.arange(8)).loss == pytest.approx(chance, abs=0.05)


def test_the_papers_and_pytorchs_initialisations():
    network = narrow("paper", units=128)
    paper, pytorch = once(lambda: [init_variables(network, jax.random.key(0), s)[0] for s in ("paper", "pytorch")])
    assert [name for name in paper if paper[name]["bias"].mean() == 1] == ["conv2", "conv4", "conv5", "fc6", "fc7"]
    assert paper["fc7"]["kernel"].std() == pytest.approx(0.01, rel=0.03)
    assert abs(pytorch["fc7"]["kernel"]).max() == pytest.approx(128**-0.5, rel=0.01)


def test_batch_norm_tracks_unbiased_statistics_of_large_activations():
    network = narrow("small", kernels=(1, 1, 1, 1, 1))
    params, stats = random_weights(make_step(network))
    x = 300 + np.random.default_rng(0).standard_normal((3, 16, 16, 3), np.float32)
    training = Training(jax.random.key(0), np.arange(3), frozenset())
    apply = jax.jit(lambda *args: Trunk(network).apply(*args, mutable=["stats", "activations"]))
    _, seen = apply({"params": params, "stats": stats}, x, training)
    pooled = np.float64(seen["activations"]["conv1_pool"]).reshape(-1, 8)
    batch = {"mean": pooled.mean(0), "var": pooled.var(0, ddof=1)}
    assert_close(seen["stats"]["conv1_bn"], optax.incremental_update(batch, stats["conv1_bn"], 0.1))


@pytest.mark.parametrize("precision, centre, tolerance", [("float32", 0, 1e-5), ("bfloat16", 300, 0.02)])
def test_batch_norm_matches_flaxs_in_value_and_gradient(precision, centre, tolerance):
    network, rng = Network((Conv(3, 1), BatchNorm()), (Dense(2),), 4), np.random.default_rng(0)
    x = (centre + 30 * rng.standard_normal((8, 4, 4, 3), np.float32)).astype(precision)
    weights = {name: 1 + rng.random(3, np.float32) for name in ("scale", "bias")}
    stats = {"mean": np.zeros(3, np.float32), "var": np.ones(3, np.float32)}
    training, g = Training(jax.random.key(0), np.arange(8), frozenset()), rng.standard_normal(x.shape, np.float32)

    def ours(weights, x):
        params = {"conv1": {"kernel": np.eye(3, dtype=np.float32)[None, None]}, "conv1_bn": weights}
        return Trunk(network).apply({"params": params, "stats": {"conv1_bn": stats}}, x, training, mutable="stats")[0]

    def flaxs(weights, x):
        layer = nn.BatchNorm(use_running_average=False, use_fast_variance=False)
        return layer.apply({"params": weights, "batch_stats": stats}, x, mutable="batch_stats")[0]

    def value_and_gradients(function):
        y, pull = jax.vjp(lambda *args: function(*args).astype(np.float32), weights, x)
        return jax.tree.map(lambda array: array.astype(np.float32), (y, pull(g)))

    assert_close(*once(lambda: (value_and_gradients(ours), value_and_gradients(flaxs))), tolerance)


@pytest.mark.parametrize("backend", Backend)
def test_bfloat16_stays_close_to_float32_with_float32_weights(backend):
    network = narrow("small", lrn="paper", filters=(16, 16, 8, 8, 16))
    (loss, update), (exact_loss, exact) = (
        one_update(make_step(network, precision=precision, backend=backend)) for precision in ("bfloat16", "float32")
    )
    assert loss == pytest.approx(exact_loss, rel=0.01) and loss != exact_loss
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(update))
    assert_close(update, exact, 0.5)  # rounding flips some ReLUs and some pooling windows
