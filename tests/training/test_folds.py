"""Cross-validation on cached features: nothing that is scored was trained on, and the figure reaches the user."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from alexnet_jax import AverageTo, Conv, Tanh, train
from alexnet_jax.config import Augment, Input, Model, Optimizer, Stage
from alexnet_jax.training.folds import FOLDS, deal
from tests.tiny import TINY, assert_same_run, write_colours

pytestmark = pytest.mark.usefixtures("no_report")
CACHED = replace(
    TINY,
    model=Model([Conv(8, 3), Tanh(), AverageTo(4)], image_size=8),
    input=Input(resize=8, val_fraction=0.0),
    augment=Augment(),
    optimizer=Optimizer("adam"),
    stages=(Stage(first_layer="head", cached_views=2, crop="center"),),
    steps=60,
    eval_every=None,
    checkpoint_every=None,
    class_shares="equal",
)


def results(run):
    return json.loads((run / "results.json").read_text())


def test_classes_are_spread_evenly_and_copies_share_a_fold_and_one_score():
    labels, seen = np.repeat([0, 1, 2], [23, 9, 4]), np.isin(np.arange(36), [7, 11])
    copies = [[0, 5, 9], [2, 24], [6, 7]]  # of one label; of two; and with one that the first weights saw
    for seed in range(10):
        folds, scored = deal(labels, copies, seen, seed)
        assert all(len(set(folds[group])) == 1 for group in copies)
        assert np.flatnonzero(~scored).tolist() == [2, 5, 6, 7, 9, 11, 24]
        distinct = ~np.isin(np.arange(36), [5, 9, 24, 7])
        assert all(np.ptp(np.bincount(folds[distinct & (labels == c)], minlength=FOLDS)) <= 1 for c in range(3))


def test_labels_that_can_only_be_memorised_score_at_chance_despite_copies(tmp_path):
    write_colours(tmp_path / "noise", 20, colours=dict.fromkeys("ab", (128,) * 3), noise=60)
    for file in list((tmp_path / "noise").glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy {file.stem}"))
        Image.open(file).save(file.with_suffix(".bmp"))
    run = train(CACHED, data=tmp_path / "noise", out=tmp_path / "run", steps=200, log_every=20)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["error"] < 0.1 and results(run)["cross_validation"]["counts"] == {"a": 20, "b": 20}
    assert results(run)["mean_over_classes"]["mean"] < 0.8


def test_it_leads_the_summary_survives_a_pause_and_leaves_the_run_as_it_was(tmp_path, monkeypatch, capsys):
    write_colours(data := tmp_path / "data", 12)
    for number in range(3, 12):
        (data / f"red/{number}.png").unlink()
    config = replace(CACHED, data=str(data), fake_devices=2)
    train(config, out=tmp_path / "paused", stop_at=5)
    run = train(config, out=tmp_path / "paused")
    assert results(run)["cross_validation"]["per_class"] == {"blue": 1, "green": 1, "red": 1}
    expected = {"mean": 1, "low": 18 / (18 + 1.96**2), "high": 1, "source": "cross-validation"}  # 9 / (1/6 + 1/3)
    assert results(run)["mean_over_classes"] == pytest.approx(expected)

    capsys.readouterr()
    again = train(config, out=tmp_path / "again", init=run)  # whose first weights have seen every image
    assert "cross_validation" not in results(again) and "Mean over" not in capsys.readouterr().err
    write_colours(tmp_path / "new", 4, seed=1)
    train(config, data=tmp_path / "new", out=tmp_path / "on new images", init=run)
    assert "Mean over classes: 100.0% (95% interval 75.7% to 100.0%), by 5-fold" in capsys.readouterr().err

    monkeypatch.setattr("alexnet_jax.training.folds.ENOUGH_HELD_OUT", 0)
    without = train(config, out=tmp_path / "without")
    assert "cross_validation" not in results(without)
    assert_same_run(run, without)


@pytest.mark.slow
def test_two_processes_cross_validate_as_one_does(tmp_path):
    write_colours(data := tmp_path / "data", 8, noise=150)
    one, two = (results(train(CACHED, data=data, out=tmp_path / str(n), processes=n)) for n in (1, 2))
    assert two["cross_validation"]["count"] == 24
    assert two["cross_validation"]["loss"] == pytest.approx(one["cross_validation"]["loss"], rel=2e-3)
