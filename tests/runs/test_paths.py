"""Odd places for a run, its data and its packs, and folders that change under it."""

import errno
import os
import random
import shutil

import pytest

from alexnet_jax import UserError, train
from alexnet_jax.runs import settle
from alexnet_jax.store.folder import checkpoint_steps
from tests import smooth
from tests.smooth import SMOOTH
from tests.tiny import assert_same_run, write_colours

pytestmark = pytest.mark.usefixtures("no_report")
MUST_WORK = ["[2024]", "{a,b}", " ", "été", "{0}", "[!x", "]"]
OTHERS = [
    "*",
    "?",
    "#",
    "%20",
    "'",
    '"',
    "$HOME",
    ":",
    ";",
    "&",
    "猫",
    "\\",
    "\n",
    os.fsdecode(b"\xe9"),
    "|",
    "@",
    ".tmp",
]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_odd_paths_work_or_are_refused_before_training(alexnet, photos, smooth_run, tmp_path, seed):
    rng = random.Random(seed)
    pieces = [MUST_WORK if seed == 0 else rng.sample(MUST_WORK, 2) + rng.sample(OTHERS, 3) for _ in range(3)]
    run, data, packs = (tmp_path / f"{i}{''.join(each)}" for i, each in enumerate(pieces))
    shutil.copytree(photos, data)
    command = "train", "--config", smooth.__file__, "--data", data, "--pack-dir", packs, "--out", run / run.name
    if "\\" in run.name or not run.name.isprintable():
        assert "Choose another --out" in alexnet(*command, status=1)
        assert list(tmp_path.iterdir()) == [data]
        return
    alexnet(*command, "--stop-at", 7)
    assert alexnet("predict", run / run.name, data / "val" / "red", "--json")[0]["top"][0]["label"] == "red"
    assert "Resuming at step 7" in alexnet(*command)
    assert_same_run(run / run.name, smooth_run)
    assert set(tmp_path.iterdir()) == {run, data, packs}


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(train_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert "is a URL" in train_command("gs://bucket/run", status=1)
    train_command("~/run", "--config", smooth.__file__, "--stop-at", 1)
    assert os.listdir() == ["home"] and checkpoint_steps(tmp_path / "home" / "run") == [1]  # noqa: PTH208


def test_a_run_that_cannot_restore_a_checkpoint_ends_at_once_and_leaves_nothing(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("orbax.checkpoint.Checkpointer.restore", lambda *_, **__: open(tmp_path / "missing"))  # noqa: PTH123, SIM115
    with pytest.raises(UserError, match="Cannot keep checkpoints"):
        train(SMOOTH, data=photos, out=tmp_path / "new" / "run")
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_locks_will_do(photos, smooth_run, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("lockf", "flock"):
        monkeypatch.setattr(f"fcntl.{name}", unsupported)
    assert_same_run(train(SMOOTH, data=photos, out=tmp_path / "run", pack_dir=tmp_path / "packs"), smooth_run)


def test_a_run_whose_folder_is_renamed_stops_and_resumes_there(photos, smooth_run, tmp_path):
    def rename(row):
        if row["step"] == 4:
            (tmp_path / "old").rename(tmp_path / "new")

    train(SMOOTH, data=photos, out=tmp_path / "old", stop_at=2)
    with pytest.raises(UserError, match="was moved or removed"):
        train(SMOOTH, data=photos, out=tmp_path / "old", callbacks=[rename])
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]
    assert_same_run(train(SMOOTH, data=photos, out=tmp_path / "new"), smooth_run)


def test_a_run_that_another_finishes_meanwhile_is_not_taken_for_ones_own(smooth_run, tmp_path, monkeypatch):
    def pack_slowly(*arguments, real=settle.open_data):
        shutil.copytree(smooth_run, tmp_path / "run")
        return real(*arguments)

    write_colours(tmp_path / "other", 12, seed=7)
    monkeypatch.setattr(settle, "open_data", pack_slowly)
    with pytest.raises(UserError, match="other images"):
        train(SMOOTH, data=tmp_path / "other", out=tmp_path / "run")


def test_a_paused_run_keeps_its_images_when_a_class_is_added_and_says_why_if_it_cannot(
    photos, smooth_run, tmp_path, capsys, monkeypatch
):
    data = shutil.copytree(photos, tmp_path / "data")
    options = {"data": data, "out": tmp_path / "run", "pack_dir": tmp_path / "packs"}
    train(SMOOTH, stop_at=5, **options)
    write_colours(data / "train", 3, colours={"white": 250})
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "empty"))
    with pytest.raises(UserError, match="new classes: white"):
        train(SMOOTH, **options | {"pack_dir": tmp_path / "elsewhere"})
    assert_same_run(train(SMOOTH, **options), smooth_run)
    assert "the run's own pack" in capsys.readouterr().err
