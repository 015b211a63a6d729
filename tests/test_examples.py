"""Each example runs, made tiny through its arguments, and does what it says."""

import ast
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import alexnet_jax
from alexnet_jax import AlexNet, AverageTo, BatchNorm, Conv, Dense, Dropout, Tanh, config, load
from examples import distil, mixup, own_layout, own_loop, own_optimizer, vgg11
from tests.tiny import COLOURS, TINY, losses, rows

ROOT = Path(__file__).parents[1]
SCRIPTS, NOTEBOOK = sorted((ROOT / "examples").glob("*.py")), ROOT / "examples/photos.ipynb"
MODEL = AlexNet(
    [Conv(4, 3), BatchNorm(), Tanh(), AverageTo(2), Dense(16), Tanh(), Dropout(0.1)], classes=3, image_size=8
)


def results(run):
    return json.loads((run / "results.json").read_text())


def test_the_examples_use_public_names_alone_and_the_reference_has_them_all():
    reference = (ROOT / "docs/api.md").read_text()
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    public = {"alexnet_jax": alexnet_jax.__all__, "alexnet_jax.config": config.__all__}
    for source in [*(path.read_text() for path in SCRIPTS), *("".join(cell["source"]) for cell in cells)]:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("alexnet_jax"):
                assert {alias.name for alias in node.names} <= set(public[node.module])
    assert [path.name for path in [*SCRIPTS, NOTEBOOK] if f"(../examples/{path.name})" not in reference] == []
    assert [name for name in alexnet_jax.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


@pytest.mark.slow
def test_own_loop(photos):
    assert own_loop.main(MODEL, str(photos), steps=60, batch_size=8) == 1


@pytest.mark.slow
def test_own_optimizer_loss_and_tracker(photos, tmp_path, no_report):
    run, tracker = own_optimizer.main(MODEL, photos, steps=40, out=tmp_path / "run")
    assert tracker.history["loss"] == {row["step"]: row["loss"] for row in rows(run)}
    guessing = (1 - 1 / 3) ** 2 * np.log(3)  # under the focal loss
    assert losses(run)[-1] < losses(run)[0] < guessing
    assert tracker.history["top1"] == {40: 1}


@pytest.mark.slow
def test_mixup_and_cutmix_give_each_label_its_share_of_the_pixels(photos, tmp_path, no_report):
    labels = np.arange(3)
    batch = {"image": np.float32(np.broadcast_to(np.eye(3)[:, None, None], (3, 8, 8, 3))), "label": labels}
    keys = jax.random.split(jax.random.key(0), 32)
    mixed = jax.device_get(jax.jit(jax.vmap(lambda key: mixup.mixup_or_cutmix(batch, key, 3)))(keys))
    np.testing.assert_allclose(mixed["label"], mixed["image"].mean((2, 3)), atol=1e-5)  # a class is a colour
    blended, patched = mixed["label"].max((1, 2)) < 0.99, np.ptp(mixed["image"], (2, 3)).max((1, 2)) == 1
    assert (blended & patched).any() and (blended & ~patched).any()

    assert results(mixup.main(MODEL, photos, steps=40, out=tmp_path / "run"))["scores"]["val"]["top1"] == 1


@pytest.mark.slow
def test_a_student_follows_its_teacher_and_not_the_labels(photos, finished_run, tmp_path, no_report):
    names = sorted(COLOURS)
    for split in ("train", "val"):
        for name, wrong in zip(names, np.roll(names, 1), strict=True):
            shutil.copytree(photos / split / name, tmp_path / "mislabelled" / split / wrong)
    teacher = replace(TINY, data=str(photos), out=str(shutil.copytree(finished_run, tmp_path / "teacher")))
    run = distil.main(teacher, MODEL, tmp_path / "mislabelled", steps=40, out=tmp_path / "student")
    assert [top[0]["class"] for top in load(run).predict(photos / "val")] == np.repeat(names, 5).tolist()


@pytest.mark.slow
def test_vgg11_has_torchvisions_parameters_and_trains_with_its_dense_layers_split(photos, tmp_path, no_report):
    vgg11_bn, convolution_biases = 132_868_840, 64 + 128 + 2 * 256 + 4 * 512  # which batch norm would cancel
    assert sum(node.size for node in AlexNet(vgg11.vgg11()).network.nodes) == vgg11_bn - convolution_biases

    run = vgg11.main(1, photos, steps=4, out=tmp_path / "run")
    assert results(run)["mesh"] == {"layout": "row", "data": 4, "model": 2}
    assert losses(run)[-1] < np.log(3)


@pytest.mark.slow
def test_own_layout_is_planned_by_its_own_bytes_and_trains(photos, tmp_path, no_report):
    run, plans = own_layout.main(MODEL, photos, steps=40, out=tmp_path / "run")
    (own,), (replicated,) = ([p for p in plans if p["layout"] == name] for name in ("FullySharded", "replicated"))
    # A gather and a scatter of a kernel in bfloat16 send half of what an all-reduce of its float32 gradient does.
    saved = 2 * 7 / 8 * 2 * (9216 * 4096 + 4096 * 4096 + 4096 * 1000)
    assert own["pinned"] and replicated["bytes_sent_per_device"] - own["bytes_sent_per_device"] == saved
    assert results(run)["mesh"] == {"layout": "FullySharded", "data": 4, "model": 2}
    assert results(run)["scores"]["val"]["top1"] == 1


@pytest.mark.slow
def test_the_notebook_goes_from_photos_to_predictions_in_a_kernel(photos, finished_run, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells[0].source += f"\nPHOTOS, WEIGHTS = {str(photos)!r}, {str(finished_run)!r}"
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    guesses = re.findall(r"(\w+)/\d+\.png  (\w+) \d+%", printed)
    assert {folder for folder, _ in guesses} == set(COLOURS) and all(folder == guess for folder, guess in guesses)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert (tmp_path / "runs/photos/model.onnx").exists()
