"""Runs that the release of format 1 made: see tests/training/stored/make.py."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import alexnet_jax
from alexnet_jax.store.folder import read_record
from tests.tiny import losses, rows
from tests.training.stored.make import RUNS

STORED = Path(__file__).parents[1] / "training" / "stored"
QUICK = ("muon-stages", "plateau")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "runs")
    with tarfile.open(STORED / "paused-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in RUNS])
def test_a_paused_run_goes_on_with_the_losses_that_it_would_have_had(stored, name):
    run, expected = stored / name, json.loads((stored / name / "losses.json").read_text())
    assert alexnet_jax.load(run).classes == ["blue", "green", "red"]
    alexnet_jax.train(read_record(run).config, data=stored / "pack-1", out=run, stop_at=len(expected))
    assert losses(run) == pytest.approx(expected, rel=1e-3)


def test_a_run_opens_whatever_becomes_of_its_config_and_finishes(stored, photos, tmp_path):
    run = shutil.copytree(stored / "run-1", tmp_path / "run")
    saved = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(saved | {"optimizer": "gone", "a field of another release": 1}))
    assert alexnet_jax.load(run).predict(photos / "val" / "red" / "0.png")[0][0]["label"] == "red"
    (run / "config.json").write_text(json.dumps(saved))
    alexnet_jax.train(read_record(run).config, data=stored / "pack-1", out=run, stop_at=None)
    assert len(losses(run)) == 40 and rows(run, "top1")[-1]["top1"] == 1


def test_the_best_weights_outlive_the_checkpoint_that_held_them(stored, tmp_path):
    """Format 1 kept the best as a checkpoint of its own: that of step 12, in this run of 13."""
    with tarfile.open(STORED / "paused-1.tar.xz") as archive:
        archive.extractall(tmp_path, [m for m in archive if m.name.startswith("./plateau")], filter="data")
    best = alexnet_jax.load(run := tmp_path / "plateau").variables
    for stop in (14, 15):
        alexnet_jax.train(read_record(run).config, data=stored / "pack-1", out=run, stop_at=stop)
    assert not (run / "checkpoints" / "12").exists()
    np.testing.assert_equal(alexnet_jax.load(run).variables, best)
