"""Each set of kernels against plain lax, in value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from alexnet_jax.model.variants import LRNS
from alexnet_jax.ops.dropout import dropout
from alexnet_jax.ops.kernels import CPU, GPU, REFERENCE
from alexnet_jax.ops.pooling import average_to

TUNED = pytest.mark.parametrize("kernels", [CPU, GPU], ids=["cpu", "gpu"])


def assert_same_function(ours, oracle, *arguments, tolerance=2e-5):
    def value_and_gradients(function):
        y, pull = jax.vjp(function, *arguments)
        return y, *pull(jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    got, expected = jax.jit(lambda: (value_and_gradients(ours), value_and_gradients(oracle)))()
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), rtol=0)


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 7))
    edges = tuple(map(int, rng.integers(0, size, 2)))
    return (
        int(rng.integers(size, 24)),
        size,
        int(rng.integers(1, 4)),
        edges,
        *map(int, rng.choice([[3, 1], [17, 1], [16, 2]])),
    )


VARIANT_SHAPES = [
    (224, 11, 4, (2, 2), 3, 1),
    (224, 11, 4, (0, 3), 3, 1),
    (227, 11, 4, (0, 0), 3, 1),
    (67, 15, 4, (2, 2), 3, 1),
    (40, 21, 4, (0, 3), 3, 1),
    (27, 5, 1, (2, 2), 16, 2),
    (13, 3, 1, (1, 1), 16, 1),
    (32, 5, 1, (2, 2), 3, 1),
    (1, 3, 1, (1, 1), 16, 1),
]


@TUNED
@pytest.mark.parametrize("shape", VARIANT_SHAPES + [random_convolution(seed) for seed in range(10)], ids=str)
def test_convolution(kernels, shape):
    side, size, stride, edges, channels, groups = shape
    if kernels is GPU:  # which hands all but images to the reference
        channels, groups = 3, 1
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, side, side, channels * groups), np.float32)
    assert_same_function(
        lambda x, w: kernels.leave(kernels.convolve(kernels.enter(x), w, stride, edges, groups)),
        lambda x, w: REFERENCE.convolve(x, w, stride, edges, groups),
        x,
        rng.standard_normal((size, size, channels, 6), np.float32),
    )


def random_pooling(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 5))
    return int(rng.integers(size, 15)), size, int(rng.integers(1, 5)), int(rng.integers(size))


@TUNED
@pytest.mark.parametrize("shape", [(13, 3, 2, 0), (8, 3, 2, 1), (3, 3, 2, 0), *map(random_pooling, range(5))], ids=str)
def test_pooling_with_ties(kernels, shape):
    side, *window = shape
    assert_same_function(
        lambda x: kernels.leave(kernels.max_pool(kernels.enter(x), *window, kernels.rows)),
        lambda x: REFERENCE.max_pool(x, *window, 1),
        np.random.default_rng(side).integers(-3, 1, (2, side, side, 5)).astype(np.float32),
    )


def test_adaptive_average_uses_pytorchs_windows():
    x = jnp.arange(5.0)[None, :, None, None] * jnp.ones((1, 5, 5, 1))
    np.testing.assert_allclose(average_to(x, 3, 1)[0, :, 0, 0], [0.5, 2, 3.5], rtol=1e-6)  # 0-1, 1-3, 3-4


@pytest.mark.parametrize("convention, expected", [("paper", 23.24), ("convnet", 43.87), ("caffe", 59.46)])
def test_the_references_lrn_has_the_published_values_and_stops_at_a_towers_edge(convention, expected):
    layer, x = LRNS[convention], np.full(12, 100.0, np.float32)
    assert REFERENCE.lrn(x, layer.k, layer.scale, 1)[5] == pytest.approx(expected, abs=0.005)
    assert REFERENCE.lrn(x, layer.k, layer.scale, 2)[5] == pytest.approx(100 / (layer.k + layer.scale * 3e4) ** 0.75)


@TUNED
@pytest.mark.parametrize("seed", range(4))
def test_lrn(kernels, seed):
    rng, towers = np.random.default_rng(seed), 1 + seed % 2
    x = 100 * rng.standard_normal((*rng.integers(1, 5, 3), towers * rng.integers(2, 20)), np.float32)
    assert_same_function(lambda x: kernels.lrn(x, 2, 1e-4, towers), lambda x: REFERENCE.lrn(x, 2, 1e-4, towers), x)


@TUNED
def test_lrn_survives_large_activations_in_bfloat16(kernels):
    x = 300 + np.random.default_rng(0).standard_normal((2, 3, 3, 12), np.float32)
    assert_same_function(
        lambda x: kernels.lrn(x.astype(jnp.bfloat16), 2, 1e-4, 1).astype(jnp.float32),
        lambda x: REFERENCE.lrn(x, 2, 1e-4, 1),
        x,
        tolerance=0.02,
    )


def test_dropout_masks_are_fair_and_independent():
    def mask(seed):
        return np.array(dropout(jnp.ones((512, 512)), 0.3, jax.random.key(seed), jnp.arange(512), jnp.arange(512)))

    first = mask(0)
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.7], rtol=1e-6)
    assert first.mean() == pytest.approx(1, abs=0.005)
    for other in (np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, (1, -1), (0, 1)), mask(1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
