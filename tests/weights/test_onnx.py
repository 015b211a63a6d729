import json
import typing

import numpy as np
import onnx
import onnxruntime
import pytest

import alexnet_jax
from alexnet_jax.model.layers import Custom, Layer
from alexnet_jax.model.variants import VARIANTS
from alexnet_jax.store.models import export
from alexnet_jax.weights.exports import write_weights
from tests.weights.tables import CASES, inputs_and_logits, snippet, write_pictures


def test_the_cases_hold_every_kind_of_layer(narrow):
    kinds = {type(node.layer) for case in CASES.values() for node in narrow(**case).network.nodes}
    assert kinds == set(typing.get_args(Layer)) - {Custom}


def assert_onnxruntime_agrees(trained, path, case="", precision="float32", share=1e-4):
    write_weights(trained, path, precision)
    onnx.checker.check_model(path, full_check=True)
    session, (x, ours) = onnxruntime.InferenceSession(path), inputs_and_logits(trained, case)
    for count in (1, 3):
        (theirs,) = session.run(["logits"], {"images": x[:count]})
        np.testing.assert_allclose(theirs, ours[:count], rtol=0, atol=share * np.abs(ours).max())
    return session


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_our_logits(tmp_path, narrow, case):
    trained = narrow(**CASES[case])
    metadata = assert_onnxruntime_agrees(trained, tmp_path / "model.onnx", case).get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["classes"])) == trained.classes
    assert json.loads(metadata["preprocessing"])["std"] == [0.4, 0.5, 0.6]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_onnxruntime_gives_our_logits_at_full_width(tmp_path, narrow, variant):
    assert_onnxruntime_agrees(narrow(variant, filters=None, units=None), tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()


@pytest.mark.parametrize(("precision", "size", "share"), [("float16", 0.51, 3e-3), ("int8", 0.26, 5e-2)])
def test_a_lower_precision_gives_a_smaller_file_and_nearly_the_same_logits(tmp_path, narrow, precision, size, share):
    trained = narrow(units=1024)
    trained.params["fc7"]["kernel"][:, 0] = 0  # a dead unit has no scale
    trained.params["fc7"]["kernel"][:, 1] *= 1000  # and this one must not cost the others their precision
    trained.params["fc8"]["kernel"][1] = 0
    assert_onnxruntime_agrees(trained, tmp_path / "small.onnx", precision=precision, share=share)
    write_weights(trained, tmp_path / "full.onnx")
    assert (tmp_path / "small.onnx").stat().st_size < size * (tmp_path / "full.onnx").stat().st_size


def test_the_manuals_snippet_agrees_with_predict_and_notices_damage(finished_run, tmp_path, monkeypatch, capsys):
    model, code = alexnet_jax.load(finished_run), snippet("In onnxruntime")
    for picture in write_pictures(tmp_path):
        monkeypatch.chdir(picture.parent)
        (path,), _ = export(finished_run, "photos.onnx")
        exec(code, names := {})
        np.testing.assert_allclose(names["logits"], model.logits(picture), rtol=0, atol=1e-4)
        assert capsys.readouterr().out.strip() == model.predict(picture)[0][0]["class"]
    content = path.read_bytes()
    path.write_bytes(content[:3000] + bytes(50) + content[3050:])
    with pytest.raises(AssertionError, match="damaged"):
        exec(code, {})
