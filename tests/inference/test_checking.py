import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from alexnet_jax import UserError
from alexnet_jax.inference import checking, suspects
from tests.tiny import write_colours


@pytest.fixture
def messy(tmp_path):
    """Two wrong labels, a copy, a picture under two labels, a tiny class and an empty file."""
    write_colours(data := tmp_path / "my <b>photos", 20, seed=5)
    write_colours(data, 2, colours={"white": 230})
    (data / "red/0.png").rename(data / "blue/was red.png")
    (data / "blue/0.png").rename(data / "green/was blue.png")
    shutil.copy(data / "green/was blue.png", data / "green/was blue - Copy.png")
    Image.open(data / "green/1.png").save(data / "red/<i>green.bmp")
    (data / "red/empty.png").touch()
    return data


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_check_finds_what_was_planted_and_changes_nothing(alexnet, finished_run, messy, monkeypatch):
    monkeypatch.chdir(messy)
    before = snapshot(messy)
    found = alexnet("check", ".", "--model", finished_run, "--json")
    assert found["classes"] == {"blue": 20, "green": 22, "red": 20, "white": 2} and found["tiny_classes"] == ["white"]
    assert found["conflicts"] == [["green/1.png", "red/<i>green.bmp"]] and found["unreadable"] == ["red/empty.png"]
    assert found["duplicates"] == [*found["conflicts"], ["green/was blue - Copy.png", "green/was blue.png"]]
    assert {tuple(suspect.values()) for suspect in found["suspects"] if "white" not in suspect.values()} == {
        ("blue/was red.png", "blue", "red"),
        ("green/was blue.png", "green", "blue"),
        ("green/was blue - Copy.png", "green", "blue"),
        ("red/<i>green.bmp", "red", "green"),
    }
    assert snapshot(messy) == before

    page = Path(found["page"])
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert "blue/was red.png" in page.read_text() and "<i>green" not in page.read_text()
    monkeypatch.chdir(messy.parent)
    said = alexnet("check", messy, "--model", finished_run)
    assert "blue/was red.png: labelled blue, looks like red" in said and "check-my_b_photos.html" in said
    assert "not written by alexnet" in alexnet("check", messy, "--out", messy / "red/1.png", status=1)


def test_without_a_model_all_but_the_labels_is_checked(messy, monkeypatch, capsys):
    def offline(_):
        raise UserError("Cannot download.")

    monkeypatch.setattr(checking, "read_model", offline)
    result = checking.check(messy)
    assert (result.labels_checked, result.suspects, len(result.duplicates)) == (False, [], 2)
    assert "Labels are not checked" in capsys.readouterr().err
    with pytest.raises(UserError, match="Cannot download"):
        checking.check(messy, "torchvision")


def test_each_prediction_is_that_of_a_fit_to_the_other_images(monkeypatch):
    monkeypatch.setattr(suspects, "CHUNK", 16)
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(40, 30)), np.repeat([0, 1, 2], [25, 11, 4])
    rows = suspects.kernel_features(lambda indices: [x[indices]] if len(indices) else [], 40)
    got = np.concatenate(list(suspects.left_out_predictions(rows, labels)))
    unit = (x - x.mean(0)) / np.linalg.norm(x - x.mean(0), axis=1, keepdims=True)
    kernel, weights = np.exp(unit @ unit.T - 1), 40 / (5 + 11**0.5 + 2) / np.sqrt(np.bincount(labels))[labels]
    for i in range(40):
        others = np.arange(40) != i
        fit = np.linalg.solve(
            (kernel + np.diag(suspects.RIDGE / weights))[others][:, others], np.eye(3)[labels[others]]
        )
        np.testing.assert_allclose(got[i], kernel[i, others] @ fit, atol=2e-3)


def test_wrong_labels_lead_among_more_images_than_landmarks(monkeypatch):
    monkeypatch.setattr(suspects, "LANDMARKS", 64)
    random = np.random.default_rng(0)
    true = np.append(random.choice([0, 1, 3], 1500, p=[0.8, 0.15, 0.05]), 4)  # no 2, and one 4
    x, labels = 2 * np.eye(16)[true] + random.normal(0, 0.3, (1501, 16)), true.copy()
    wrong = np.flatnonzero(true < 2)[:20]
    labels[wrong] = 1 - true[wrong]
    suggested, doubt = suspects.doubts(lambda indices: np.array_split(x[indices], 3), labels)
    assert (suggested[wrong] == true[wrong]).all() and np.mean(suggested == true) > 0.99 and suggested[-1] == 4
    assert set(np.argsort(-doubt[:-1])[:20]) == set(wrong)
