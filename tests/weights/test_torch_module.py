"""The exported PyTorch module, run by PyTorch."""

import ast
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import alexnet_jax
from alexnet_jax.inference.classifier import Classifier
from alexnet_jax.store.models import export, whole_model
from alexnet_jax.weights.exports import write_weights
from tests.weights.tables import CASES, inputs_and_logits, snippet, write_pictures

NAMES = ('"""); raise SystemExit #', "two\nlines $count {x} \\", "crème \udcff\u202e\0")
LEVELS = {"deep": None, "levelled": (100, 4000)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("modules")


@pytest.fixture(scope="module")
def pytorch(folder, run_torch, narrow, finished_run):
    """Each case's logits, ours and PyTorch's, from one PyTorch process."""
    ours = {}
    for case, options in CASES.items():
        write_weights(trained := replace(narrow(**options), classes=NAMES), folder / f"case_{case}.py")
        x, ours[case] = inputs_and_logits(trained, case)
        np.save(folder / f"case_{case}.npy", x)
    deep = np.random.default_rng(0).integers(0, 4096, (13, 17), np.uint16)
    Image.fromarray(deep).save(folder / "deep.png")
    for case, levels in LEVELS.items():
        trained = whole_model(finished_run)
        trained = replace(trained, preprocessing=replace(trained.preprocessing, levels=levels))
        write_weights(trained, folder / f"case_{case}.py")
        ours[case] = Classifier(trained).logits(folder / "deep.png")
    colour = np.dstack([deep, deep[::-1], deep // 2])
    np.save(folder / "colour.npy", colour)
    cv2.imwrite(folder / "colour.png", colour[..., ::-1])
    ours["deep colour"] = Classifier(trained).logits(folder / "colour.png")
    export(finished_run, folder / "photos.py")
    ours["snippet"] = alexnet_jax.load(finished_run).logits(write_pictures(folder))
    (folder / "snippet.txt").write_text(snippet("In PyTorch"))
    run_torch("from tests.weights.oracle import run_modules; run_modules()", folder)
    return ours, json.loads((folder / "results.json").read_text())


@pytest.mark.torch
@pytest.mark.parametrize("case", [*CASES, *LEVELS, "deep colour", "snippet"])
def test_pytorch_gives_our_logits(pytorch, case):
    ours, theirs = (results[case] for results in pytorch)
    assert np.shape(theirs) == ours.shape
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4 * np.abs(ours).max())


@pytest.mark.torch
def test_the_module_keeps_its_names_and_notices_damage(pytorch):
    assert tuple(pytorch[1]["classes"]) == NAMES and "CRC" in pytorch[1]["damage"]


@pytest.mark.torch
def test_a_file_that_pillow_would_misread_is_refused(pytorch):
    assert "as an array" in pytorch[1]["refusal"]


def test_class_names_are_only_literals(tmp_path, narrow):
    write_weights(replace(narrow(), classes=NAMES), tmp_path / "odd.py")
    write_weights(narrow(), tmp_path / "plain.py")
    (*odd, classes), (*plain, _) = (ast.parse((tmp_path / name).read_bytes()).body for name in ("odd.py", "plain.py"))
    assert tuple(ast.literal_eval(classes.value)) == NAMES
    assert list(map(ast.dump, odd)) == list(map(ast.dump, plain))
