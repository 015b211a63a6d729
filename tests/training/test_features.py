"""Features that are kept between runs give what computing them gives, and only for the same pictures and trunk."""

import os
import stat
from dataclasses import replace

import numpy as np
import pytest

from alexnet_jax import check, train
from alexnet_jax.config import Augment, Config, Stage, changed
from alexnet_jax.data import cache
from alexnet_jax.inference.checking import check_dataset
from alexnet_jax.runs.opening import open_data, with_validation
from alexnet_jax.store.models import read_model
from tests.tiny import COLOURS, losses, write_colours
from tests.training.test_folds import CACHED

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Trains on the folder `data`, and gives the losses and what was said of features."""
    monkeypatch.setattr("alexnet_jax.training.folds.ENOUGH_HELD_OUT", 0)
    write_colours(tmp_path / "data", 8)
    config = replace(CACHED, data=str(tmp_path / "data"), pack_dir=str(tmp_path / "packs"), steps=12)
    config = changed(config, {"input.normalize": "imagenet"})  # as under --init, it does not depend on the images

    def run(name, **changes):
        found = losses(train(config, out=tmp_path / name, **changes))
        return found, [line for line in capsys.readouterr().err.splitlines() if "Reusing" in line]

    return run


def test_after_corrections_only_new_pictures_are_computed(run, tmp_path, monkeypatch):
    assert run("first")[1] == []
    data = tmp_path / "data"
    (data / "red/0.png").rename(data / "blue/was red.png")
    (data / "green/3.png").unlink()
    write_colours(tmp_path / "more", 1, seed=7)
    (tmp_path / "more/green/0.png").replace(data / "green/5.png")  # another picture under an old name
    again, said = run("again")
    assert said == ["Reusing the features of 22 of 23 images."]

    (kept,) = (entry.path for entry in cache.contents(str(tmp_path / "packs")) if entry.kind == "features")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600 and len(np.load(kept)["pictures"]) == 23
    cache.clean(str(tmp_path / "packs"))
    monkeypatch.setattr("alexnet_jax.store.features.MOST_BYTES", 0)
    computed, said = run("computed")
    assert not kept.exists() and said == []
    np.testing.assert_allclose(again, computed, rtol=2e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1},  # which draws another trunk
        {"augment": Augment(flip=False), "stages": (Stage(first_layer="head", cached_views=1, crop="center"),)},
        {"augment": Augment(translate=1)},
        {"input.normalize": "data"},
        {"deterministic": True},
        {"mesh.layout": "column", "mesh.model": 2, "mesh.wire": "bfloat16", "fake_devices": 2},
    ],
    ids=["trunk", "mirrors", "augmentation", "preprocessing", "kernels", "layout"],
)
def test_other_features_are_not_taken_for_them(run, changes):
    run("first")
    assert run("other", **changes)[1] == []


def test_a_damaged_file_is_computed_again(run, tmp_path):
    expected, _ = run("first")
    (kept,) = (tmp_path / "packs").glob("*.npz")
    whole = kept.read_bytes()
    middle = len(whole) // 2
    header_length = whole.rindex(b"\x93NUMPY") + 8  # too short a one shifts every value, and leaves the CRC unread
    shifted = whole[:header_length] + bytes([whole[header_length] - 2]) + whole[header_length + 1 :]
    overwritten = whole[:middle] + b"\xff" * 64 + whole[middle + 64 :]
    for number, content in enumerate([b"", whole[:middle], overwritten, shifted]):
        kept.write_bytes(content)
        assert run(f"damaged {number}") == (expected, [])


def test_check_reuses_its_features_and_sees_a_label_that_was_changed(finished_run, tmp_path, capsys):
    write_colours(data := tmp_path / "data", 12, seed=3)
    assert check(data, finished_run).suspects == []
    (data / "red/0.png").rename(data / "blue/was red.png")
    assert [(photo.file, other) for photo, other in check(data, finished_run).suspects] == [("blue/was red.png", "red")]
    assert "Reusing the features of 36 of 36" in capsys.readouterr().err


def test_deleted_pictures_leave_no_features(finished_run, tmp_path):
    write_colours(data := tmp_path / "data", 12, seed=3)
    check(data, finished_run, pack_dir=str(packs := tmp_path / "packs"))
    (data / "red/0.png").unlink()
    check(data, finished_run, pack_dir=str(packs))
    (kept,) = packs.glob("*.npz")
    assert len(np.load(kept)["pictures"]) == 35

    os.utime(abandoned := kept.rename(packs / f".{kept.name}.0123abcd.partial"), (0, 0))
    (being_written := packs / f".{kept.name}.4567abcd.partial").touch()
    cache.clean(str(packs))
    assert being_written.exists() and not abandoned.exists()


def test_validation_arrays_are_not_taken_for_one_picture(finished_run, tmp_path):
    write_colours(data := tmp_path / "data", 12, seed=3)
    trained, labels = read_model(finished_run), np.arange(12) % 3
    resize, config = trained.preprocessing.resize, changed(Config(data=str(data)), {"input.val_fraction": 0.0})
    colours = np.array([COLOURS[name] for name in sorted(COLOURS)])[labels, None, None]
    images = np.uint8(np.random.default_rng(5).normal(colours, 40, (12, 10, 12, 3)).clip(0, 255))
    dataset = with_validation(open_data(config, resize, None, None), (images, labels), config, resize)
    assert check_dataset(dataset, trained).suspects == []
