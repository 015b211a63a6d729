"""The host loop: running ahead as on an accelerator, saving by the clock, and its account of waiting for input."""

import json
import signal
import time
from dataclasses import replace

import pytest

from alexnet_jax import UserError, train
from alexnet_jax.config import Schedule, Stage
from alexnet_jax.data.pack import Split
from alexnet_jax.ops.kernels import GPU
from alexnet_jax.store.folder import checkpoint_steps
from alexnet_jax.training import loop
from alexnet_jax.training.signals import Stopped
from tests.smooth import SMOOTH
from tests.tiny import assert_same_run, losses, rows

pytestmark = pytest.mark.usefixtures("no_report")
LONG = replace(SMOOTH, steps=60, log_every=20, eval_every=99, checkpoint_every=None)


@pytest.fixture
def accelerator(monkeypatch):
    """The GPU's kernels, and a host that runs ahead of the devices."""
    monkeypatch.setattr(loop, "runs_ahead", lambda: True)
    monkeypatch.setattr("alexnet_jax.runs.settle.choose_kernels", lambda: GPU)


@pytest.mark.parametrize("place", ["device", "host"])
def test_running_ahead_on_the_gpus_kernels_gives_the_same_run(accelerator, photos, smooth_run, tmp_path, place):
    run = train(SMOOTH, data=photos, out=tmp_path, fake_devices=2, mesh={"layout": "row"}, input={"place": place})
    for key in ("loss", "error", "learning_rate", "eval_loss"):
        got, expected = ({row["step"]: row[key] for row in rows(each, key)} for each in (run, smooth_run))
        assert got == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("alone", [True, False], ids=["at once", "through the step"])
def test_a_signal_while_running_ahead_loses_no_step(accelerator, photos, tmp_path, monkeypatch, alone):
    def interrupt(row):
        if row["step"] == 20:
            signal.raise_signal(signal.SIGHUP)

    if not alone:  # as one of several processes, which must all stop at the same step
        monkeypatch.setattr("alexnet_jax.training.run.allgather", lambda value: [value, value])
    with pytest.raises(Stopped):
        train(LONG, data=photos, out=tmp_path / "run", steps=120, callbacks=[interrupt])
    assert 20 < rows(tmp_path / "run")[-1]["step"] == checkpoint_steps(tmp_path / "run")[0] <= 20 + 3 * loop.MOST_UNREAD
    for name in ("run", "whole"):
        train(LONG, data=photos, out=tmp_path / name, steps=120)
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_signal_saves_while_the_input_has_stalled(photos, tmp_path, monkeypatch):
    def stored(*arguments, usual=Split.stored, count=iter(range(999))):  # noqa: B008
        if next(count) == 100:
            signal.setitimer(signal.ITIMER_REAL, 1)
            deadline = time.monotonic() + 60
            while not checkpoint_steps(tmp_path) and time.monotonic() < deadline:
                time.sleep(0.01)
            saved.extend(checkpoint_steps(tmp_path))
        return usual(*arguments)

    train(LONG, data=photos, out=tmp_path / "packed", stop_at=1, input={"place": "host"})
    monkeypatch.setattr(Split, "stored", stored)
    saved, usual = [], signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        train(LONG, data=photos, out=tmp_path, workers=0, input={"place": "host"})
    signal.signal(signal.SIGALRM, usual)
    assert saved == [rows(tmp_path)[-1]["step"]]


def test_the_first_diverged_step_is_named_although_the_host_looks_later(accelerator, photos, tmp_path):
    with pytest.raises(UserError, match="at step 32: the run has diverged"):
        train(LONG, data=photos, out=tmp_path, stages=(Stage(), Stage(rate=1e9)), schedule=Schedule("constant"))
    assert checkpoint_steps(tmp_path) == [30]


def test_checkpoints_go_by_the_clock_and_change_nothing(photos, tmp_path, monkeypatch):
    saves, save = [], loop.Loop.save
    monkeypatch.setattr(loop.Loop, "save", lambda self: saves.append(self.progress.step) or save(self))
    train(LONG, data=photos, out=tmp_path / "seldom", eval_every=20)
    assert set(saves) == {60}
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    train(LONG, data=photos, out=tmp_path / "often", eval_every=20)
    assert len(set(saves)) > 3
    assert_same_run(tmp_path / "often", tmp_path / "seldom")


def test_rates_are_right_across_the_edge_of_their_table(photos, smooth_run, tmp_path, monkeypatch):
    for module in ("step", "progress", "loop"):
        monkeypatch.setattr(f"alexnet_jax.training.{module}.RATES", 5)
    assert losses(train(SMOOTH, data=photos, out=tmp_path)) == pytest.approx(losses(smooth_run), rel=1e-6)


def test_only_a_slow_source_is_waited_for_and_warned_of(photos, tmp_path, monkeypatch, capsys):
    real = Split.stored
    monkeypatch.setattr(Split, "stored", lambda *arguments: time.sleep(0.004) or real(*arguments))
    waits = {}
    for place in ("host", "device"):
        run = train(LONG, data=photos, out=tmp_path / place, stop_at=40, workers=0, input={"place": place})
        waits[place] = rows(run)[-1]["input_wait"], capsys.readouterr().err.count("input is the limit")
    assert waits["device"] == (0, 0) and waits["host"][0] > 0.5 and waits["host"][1] == 1


def test_extending_a_finished_run_goes_on_from_its_last_step(photos, smooth_run, tmp_path, capsys):
    config = replace(SMOOTH, data=str(photos), schedule=Schedule("constant"))
    run, longer = train(config, out=tmp_path / "run"), train(config, out=tmp_path / "longer", steps=18)
    train(config, out=run, steps=18, extend=True)
    assert "Extending the run from 12 to 18 steps" in capsys.readouterr().err
    assert_same_run(run, longer)
    assert json.loads((run / "results.json").read_text())["step"] == 18 and checkpoint_steps(run) == [18]
    with pytest.raises(UserError, match=r"--steps 18 \(now 12\)"):
        train(config, out=run, extend=True)
