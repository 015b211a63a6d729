"""AlexNet in a user's own code, as any Flax module."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from alexnet_jax import AlexNet, BatchNorm, Conv, Dense, Dropout, Pool, ReLU, UserError
from alexnet_jax.model import custom
from alexnet_jax.model.layers import Network

MODEL = AlexNet([Conv(4, 3), ReLU(), Pool(2, 2), BatchNorm(), Dropout(0.5), Dense(8), ReLU()], classes=3)
X, KEY = np.random.default_rng(0).standard_normal((16, 6, 6, 3), np.float32), jax.random.key(0)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(MODEL.init)(KEY, X)


def test_training_draws_dropout_and_updates_the_statistics_and_inference_does_neither(variables):
    @jax.jit
    def trained(seed):
        return MODEL.apply(variables, X, train=True, rngs={"dropout": jax.random.key(seed)}, mutable="batch_stats")

    (first, new), (again, _), (other, _) = trained(0), trained(0), trained(1)
    assert variables["params"]["fc6"]["kernel"].shape == (36, 8) and first.shape == (16, 3)
    assert np.array_equal(first, again) and not np.allclose(first, other)
    assert not variables["batch_stats"]["conv1_bn"]["mean"].any() and new["batch_stats"]["conv1_bn"]["mean"].all()
    assert jax.jit(MODEL.apply)(variables, X.astype(jnp.bfloat16)).dtype == np.float32


def test_per_example_gradients_by_vmap_sum_to_the_batchs(variables):
    def gradient(x):
        return jax.grad(lambda params: MODEL.apply(variables | {"params": params}, x).sum())(variables["params"])

    with jax.enable_x64(True):
        each, whole = jax.jit(lambda x: (jax.vmap(gradient)(x[:, None]), gradient(x)))(np.float64(X))
    for a, b in zip(jax.tree.leaves(each), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(np.sum(a, 0), b, atol=1e-5 * np.abs(b).max())


def test_flaxs_tools_see_each_layer(variables):
    table = MODEL.tabulate(KEY, X, console_kwargs={"width": 200, "force_terminal": False})
    assert all(words in table for words in ("conv1_pool", "float32[16,3,3,4]", "kernel: float32[36,8]"))
    logits, seen = jax.jit(lambda: MODEL.apply(variables, X, capture_intermediates=True))()
    conv, relu = (seen["intermediates"][name]["__call__"][0] for name in ("conv1", "conv1_relu"))
    kernel = {"params": variables["params"]["conv1"]}
    np.testing.assert_allclose(conv, nn.Conv(4, (3, 3)).apply(kernel, X), atol=1e-5)
    np.testing.assert_array_equal(relu, np.maximum(conv, 0))
    np.testing.assert_allclose(logits, jax.jit(MODEL.apply)(variables, X), atol=1e-6)


class Scaled(nn.Module):
    factor: float

    def __call__(self, x, train):
        return x * (self.factor if train else 1)


def test_a_users_layer_learns_of_training_and_is_found_again_from_a_saved_table(monkeypatch):
    model = AlexNet([Conv(2, 1), Scaled(3.0), nn.LayerNorm(epsilon=0.1)], classes=2, image_size=6)
    saved = Network.from_json(json.loads(json.dumps(model.network.to_json())))
    monkeypatch.setattr(custom, "_WRAPPED", {})  # as in a new process
    variables = jax.jit(model.init)(KEY, X)
    plain, scaled = (AlexNet(saved).apply(variables, X, train, until="conv1_scaled") for train in (False, True))
    np.testing.assert_allclose(scaled, 3 * plain, rtol=1e-6)
    np.testing.assert_array_equal(*(jax.jit(each.apply)(variables, X) for each in (AlexNet(saved), model)))
    unknown = Network.from_json(json.loads(json.dumps(saved.to_json()).replace("Scaled", "Absent")))
    with pytest.raises(UserError, match="a layer of your own, Absent"):
        AlexNet(unknown).init(KEY, X)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: AlexNet([Conv(4, 3), "relu"]), "A table holds layers"),
        (lambda: AlexNet([Dense(4)]), "needs a Conv"),
        (lambda: AlexNet([Conv(4, 3), Dense(4), Pool(2, 2)]).init(KEY, X), "fc6_pool cannot take"),
        (lambda: AlexNet("vgg").init(KEY, X), "--model.variant is 'vgg'"),
        (lambda: AlexNet("small", image_size=32).init(KEY, jnp.zeros((1, 16, 16, 3))), "built for images of 32"),
        (lambda: AlexNet([Conv(4, 3, stride=0)]), "Conv.stride is 0"),
        (lambda: AlexNet(classes=2.5).network, "AlexNet.classes is 2.5"),
        (lambda: jax.eval_shape(lambda: MODEL.clone(classes=5).apply(MODEL.init(KEY, X), X)), r"fc8 is \(8, 3\)"),
        (lambda: MODEL.init(KEY, np.uint8(X)), "normalised floats"),
        (lambda: MODEL.init(KEY, X, until="fc9"), "no layer fc9"),
    ],
)
def test_mistakes_get_one_line(make, message):
    with pytest.raises(UserError, match=message):
        make()
