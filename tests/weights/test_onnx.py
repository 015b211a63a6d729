import json
import typing

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from alexnet_jax.model.layers import Layer
from alexnet_jax.model.variants import VARIANTS
from alexnet_jax.weights.files import write_weights
from tests.steps import forward

CASES = {name: {"variant": name} for name in VARIANTS} | {
    "averaged up": {"variant": "torchvision", "image_size": 127, "head": "linear", "activation": "tanh"},
    "averaged down": {"variant": "torchvision", "image_size": 300, "head": "bottleneck"},
    "even kernels": {"variant": "small", "kernels": (4, 2, 3, 3, 1), "pooling": "plain", "towers": 2},
}


def test_the_cases_hold_every_kind_of_layer(narrow):
    kinds = {type(node.layer) for case in CASES.values() for node in narrow(**case).network.nodes}
    assert kinds == set(typing.get_args(Layer))


def assert_onnxruntime_agrees(trained, path, scale):
    write_weights(trained, path)
    onnx.checker.check_model(path, full_check=True)
    session, side = onnxruntime.InferenceSession(path), trained.network.image_size
    x = np.random.default_rng(0).normal(0, scale, (3, side, side, 3)).astype(np.float32)
    ours = np.asarray(jax.jit(forward, static_argnums=0)(trained.network, trained.params, trained.stats, x))
    for count in (1, 3):
        (theirs,) = session.run(["logits"], {"images": x[:count].transpose(0, 3, 1, 2)})
        np.testing.assert_allclose(theirs, ours[:count], rtol=0, atol=1e-4 * np.abs(ours).max())
    return session


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_our_logits(tmp_path, narrow, case):
    trained = narrow(**CASES[case])
    scale = 1 if "activation" in CASES[case] else 60  # LRN hardly acts on small values, nor tanh on large ones
    metadata = assert_onnxruntime_agrees(trained, tmp_path / "model.onnx", scale).get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["classes"])) == trained.classes
    assert json.loads(metadata["preprocessing"])["std"] == [0.4, 0.5, 0.6]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_onnxruntime_gives_our_logits_at_full_width(tmp_path, narrow, variant):
    assert_onnxruntime_agrees(narrow(variant, filters=None, units=None), tmp_path / "model.onnx", 60)
    (tmp_path / "model.onnx").unlink()
