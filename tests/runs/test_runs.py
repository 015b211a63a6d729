"""The real loop, on a tiny network."""

import json
import re
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event, SessionLog

import alexnet_jax
from alexnet_jax import UserError, train
from alexnet_jax.config import Input, Mesh, Optimizer, Schedule, Stage, changed, override
from alexnet_jax.data.dataset import open_dataset
from alexnet_jax.store.checkpoints import open_checkpoints
from alexnet_jax.store.folder import checkpoint_steps, read_record
from alexnet_jax.training.validation import Validator
from tests.smooth import SMOOTH
from tests.steps import assert_close, make_step
from tests.tiny import COLOURS, TINY, assert_same_run, losses, rows, write_colours


def test_a_run_learns_and_leaves_a_whole_folder(finished_run):
    assert rows(finished_run, "top1")[-1]["top1"] == 1
    assert [row["step"] for row in rows(finished_run)] == list(range(1, 41))
    assert losses(finished_run)[0] == pytest.approx(np.log(3), abs=0.05)
    assert all(row["images_per_second"] > 0 and 0 <= row["input_wait"] <= 1 for row in rows(finished_run))
    assert json.loads((finished_run / "config.json").read_text())["classes"] == list(COLOURS)
    assert json.loads((finished_run / "split.json").read_text())["counts"] == {"train": 36, "val": 15}
    assert (finished_run / "report.html").exists()


def test_tensorboard_gets_the_same_numbers(finished_run):
    records, events = next(finished_run.glob("events.out.tfevents.*")).read_bytes(), []
    while records:  # a length, a checksum, an event and another checksum
        end = 12 + int.from_bytes(records[:8], "little")
        events.append(Event.FromString(records[12:end]))
        records = records[end + 4 :]
    shown = {e.step: value.simple_value for e in events for value in e.summary.value if value.tag == "train/loss"}
    assert shown == pytest.approx(dict(enumerate(losses(finished_run), 1)))
    assert (events[1].step, events[1].session_log.status) == (1, SessionLog.START)


def test_resume_is_exact_with_other_workers_a_moved_source_and_a_relative_folder(
    alexnet, photos, finished_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run = train(TINY, data=photos, out="runs/a", stop_at=7, workers=2)
    assert checkpoint_steps(run) == [7] and alexnet_jax.load("runs/a").classes == list(COLOURS)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "loss": 9.0}\n{"step": 9, "lo')
    train(TINY, data=photos, out="runs/a", stop_at=23, workers=0)
    train(TINY, data=shutil.copytree(photos, tmp_path / "moved"), out="runs/a", workers=3)
    assert_same_run(run, finished_run)
    assert alexnet("eval", "runs/a", "--data", photos, "--json")["top1"] == 1


def test_a_checkpoint_resumes_on_any_mesh(photos, smooth_run, tmp_path, no_report):
    for stop, devices, mesh in [(3, 4, {"layout": "row", "model": 2}), (6, 8, {"layout": "exchange"}), (9, 2, {})]:
        train(SMOOTH, data=photos, out=tmp_path, stop_at=stop, fake_devices=devices, mesh=mesh)
    train(SMOOTH, data=photos, out=tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(smooth_run), rel=1e-5)
    assert_close(*(alexnet_jax.load(run).variables for run in (tmp_path, smooth_run)), 1e-4)


def test_weights_and_optimizer_state_are_restored_exactly_on_other_meshes(photos, tmp_path):
    def restored(data, model):
        step = make_step(read_record(tmp_path).network, "row", data, model, optimizer=SMOOTH.optimizer)
        with open_checkpoints(tmp_path, writing=False) as checkpoints:
            shapes = step.state_shapes._asdict()
            return jax.tree.leaves([checkpoints.restore(3, name, shapes[name]) for name in ("weights", "optimizer")])

    train(SMOOTH, data=photos, out=tmp_path, stop_at=3, fake_devices=4, mesh=Mesh("row", 2))
    saved = restored(2, 2)
    assert all(np.any(array) for array in saved) and not all(array.is_fully_replicated for array in saved)
    for mesh in [(4, 1), (1, 1)]:
        np.testing.assert_equal(jax.device_get(restored(*mesh)), jax.device_get(saved))


def test_a_finished_run_gets_its_missing_report_and_is_never_trained_again(train_command, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    (run / "results.json").unlink()
    (run / "report.html").rename(run / ".model.safetensors.7.partial")
    made = (run / "model.safetensors").stat().st_mtime_ns
    assert "is finished" in train_command(run)
    assert (run / "model.safetensors").stat().st_mtime_ns == made
    assert (run / "report.html").exists() and not list(run.glob("*.partial"))


def test_no_evaluation_falls_just_short_of_the_last(train_command, tmp_path):
    train_command(tmp_path, "--steps", 103, "--eval-every", None, "--checkpoint-every", None, "--log-every", 50)
    assert [row["step"] for row in rows(tmp_path, "top1")] == checkpoint_steps(tmp_path) == [103]


def test_a_finished_run_is_left_alone_and_another_config_is_refused(photos, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    train(TINY, data=photos, out=run)
    with pytest.raises(UserError, match=r"--seed 0 \(now 1\), --optimizer.name nesterov \(now sgd\)"):
        train(TINY, data=photos, out=run, seed=1, optimizer=Optimizer())
    with pytest.raises(UserError, match=r"--steps 40 .* add --extend"):
        train(TINY, data=photos, out=run, steps=None)
    write_colours(tmp_path / "other" / "train", 12, seed=5)
    with pytest.raises(UserError, match="other images"):
        train(TINY, data=tmp_path / "other", out=run)
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def falling_accuracy(monkeypatch, to=0.1):
    real, falling = Validator.__call__, iter(np.linspace(0.9, to, 20).tolist())
    monkeypatch.setattr(Validator, "__call__", lambda *args: replace(real(*args), top1=next(falling), loss=1.0))


def test_the_best_survives_without_a_checkpoint_of_its_own(photos, tmp_path, monkeypatch, capsys, no_report):
    falling_accuracy(monkeypatch)
    train(TINY, data=photos, out=tmp_path, eval_every=5, checkpoint_every=5, stop_at=25)
    assert checkpoint_steps(tmp_path) == [25, 20]
    paused = alexnet_jax.load(tmp_path).weights
    train(TINY, data=photos, out=tmp_path)
    assert "Resuming at step 25" in capsys.readouterr().err
    assert checkpoint_steps(tmp_path) == [40] and len(losses(tmp_path)) == 40
    np.testing.assert_equal(alexnet_jax.load(tmp_path).weights.params, paused.params)
    early = train(TINY, data=photos, out=tmp_path / "early", stop_at=5)
    np.testing.assert_equal(alexnet_jax.load(early).weights.params, paused.params)
    assert json.loads((tmp_path / "results.json").read_text()).items() >= {"step": 5, "chosen_on": "val"}.items()


def test_a_lucky_score_on_few_images_does_not_displace_the_last_model(photos, tmp_path, monkeypatch):
    falling_accuracy(monkeypatch, to=0.8)
    train(TINY, data=photos, out=tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["step"] == 40
    assert [path.parent.name for path in tmp_path.glob("checkpoints/*/*") if path.name in ("weights", "best")] == ["40"]


def test_test_images_choose_nothing(photos, tmp_path, monkeypatch):
    falling_accuracy(monkeypatch)
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "val").rename(data / "Test")
    run = train(TINY, data=data, out=tmp_path / "run")
    assert {row["split"] for row in rows(run, "top1")} == {"test"}
    assert json.loads((run / "results.json").read_text())["step"] == 40


def test_plateaus_cut_the_rate_across_a_resume(photos, tmp_path, monkeypatch):
    falling_accuracy(monkeypatch)
    config = replace(TINY, schedule=Schedule("plateau", patience=1), steps=24)  # an epoch is 4 steps
    train(config, data=photos, out=tmp_path, stop_at=9)
    train(config, data=photos, out=tmp_path)
    assert [row["learning_rate"] for row in rows(tmp_path)] == pytest.approx([0.03] * 12 + [0.003] * 8 + [0.0003] * 4)


@pytest.mark.slow
def test_a_default_batch_shrinks_and_nothing_held_out_skips_evaluation(tmp_path, capsys):
    write_colours(tmp_path / "data", 1)
    run = train(TINY, data=tmp_path / "data", out=tmp_path / "run", steps=3, fake_devices=2)
    said = capsys.readouterr().err
    assert "batch shrinks to 2" in said and "evaluation is skipped" in said
    assert np.isfinite(losses(run)).all() and not rows(run, "top1")
    assert all(np.isfinite(array).all() for array in load_file(run / "model.safetensors").values())


STAGES = (Stage(first_layer="head", cached_views=2, optimizer=Optimizer("adam")), Stage(first_layer="conv3", rate=0.1))


@pytest.mark.slow
def test_stages_freeze_resume_and_average(photos, finished_run, tmp_path):
    config = replace(TINY, init=str(finished_run), stages=STAGES, steps=20, average=0.9, fake_devices=2, eval_every=99)
    config = changed(config, {"model.head": "bottleneck", "mesh.layout": "row", "data": photos})
    whole, source = train(config, out=tmp_path / "whole"), alexnet_jax.load(finished_run).weights
    for stop in (4, 10, 13, None):
        pieces = train(config, out=tmp_path / "pieces", stop_at=stop)
        if stop == 10:
            frozen = alexnet_jax.load(pieces).weights
            np.testing.assert_allclose(frozen.params["conv5"]["kernel"], source.params["conv5"]["kernel"], rtol=1e-6)
            stored = (pieces / "checkpoints/10/optimizer/_METADATA").read_text()
            assert "fc6" in stored and "conv" not in stored
    assert_same_run(pieces, whole)
    tuned = alexnet_jax.load(whole).weights
    np.testing.assert_allclose(tuned.stats["conv2_bn"]["var"], source.stats["conv2_bn"]["var"], rtol=1e-6)
    assert not np.allclose(tuned.params["conv3"]["kernel"], source.params["conv3"]["kernel"], rtol=1e-5)


@pytest.mark.slow
def test_init_keeps_the_head_and_picks_the_classifiers_units_by_name(finished_run, tmp_path):
    write_colours(tmp_path / "data", 4, colours={name: COLOURS[name] for name in ("green", "red")} | {"white": 250})
    run = train(TINY, data=tmp_path / "data", out=tmp_path / "run", init=finished_run, steps=1, learning_rate=1e-20)
    source, got = (alexnet_jax.load(folder).weights.params for folder in (finished_run, run))
    np.testing.assert_equal(got["fc7"], source["fc7"])
    np.testing.assert_equal(got["fc8"]["kernel"][:, :2], source["fc8"]["kernel"][:, 1:])
    assert abs(got["fc8"]["kernel"][:, 2]).max() < 1e-12


@pytest.mark.slow
def test_finetune_works_by_default_and_stops_at_a_rate_of_ten(alexnet, photos, finished_run, tmp_path):
    command = "train", "--config", "finetune", "--data", photos, "--init", finished_run, "--fake-devices", 1, "--out"
    alexnet(*command, tmp_path / "usual")
    assert rows(tmp_path / "usual", "top1")[-1]["top1"] == 1
    said = alexnet(*command, tmp_path / "wild", "--learning-rate", 10, "--checkpoint-every", 1, status=1)
    step = int(re.search(r"at step (\d+): the run has diverged.*another --out", said)[1])
    assert checkpoint_steps(tmp_path / "wild")[0] == step - 1
    assert "freeze it untrained" in alexnet(*command, tmp_path / "new head", "--model.head", "bottleneck", status=1)


@pytest.mark.slow
def test_bfloat16_with_a_leftover_image_and_one_image_a_device(tmp_path):
    write_colours(tmp_path / "data", 11)
    config = override(TINY, {"model.lrn": "paper", "input.val_fraction": 0.0, "precision": "bfloat16", "profile": True})
    config = override(config, {"model.dropout": 0.0, "learning_rate": 0.1})  # so that 20 steps show a trend
    run = train(config, data=tmp_path / "data", out=tmp_path / "run", steps=20, fake_devices=8)  # 33 images
    exact = train(config, data=tmp_path / "data", out=tmp_path / "exact", steps=20, precision="float32", profile=False)
    assert 0 < np.median(np.abs(np.subtract(losses(run), losses(exact)))) < 0.03
    assert np.mean(losses(run)[-3:]) < 0.7 * losses(run)[0] and list(run.rglob("*.xplane.pb"))
    assert all(0 < stats["var"].min() < np.inf for stats in alexnet_jax.load(run).weights.stats.values())


def test_a_sources_own_validation_split_serves_a_plateau_from_the_same_pack(photos, tmp_path):
    pack = open_dataset(str(photos), Input(), resize=10, pack_dir=str(tmp_path)).path
    for data in (photos, pack):
        assert open_dataset(str(data), Input(val_fraction=0.1), resize=10, pack_dir=str(tmp_path)).path == pack
