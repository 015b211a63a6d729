"""The real command, under signals, kills, a full disk and several processes."""

import os
import pty
import random
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from alexnet_jax import train
from alexnet_jax.store.folder import checkpoint_steps
from tests import smooth, tiny
from tests.data.miniatures import load
from tests.smooth import SMOOTH
from tests.tiny import TINY, assert_same_run, finish, losses, run_command, start, wait_for_step

pytestmark = pytest.mark.slow
ENDLESS = "--steps", 10**6, "--eval-every", 10**6, "--checkpoint-every", 50


def assert_all_gone(processes):
    deadline = time.monotonic() + 10
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number, processes", [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_saves_and_a_second_run_is_refused(photos, tmp_path, number, processes):
    process = start(photos, tmp_path, *ENDLESS, "--processes", processes)
    try:
        wait_for_step(process, tmp_path, 5)
        if processes == 1:
            second = start(photos, tmp_path, *ENDLESS)
            assert "Another run is using" in finish(second) and second.returncode == 1
        os.killpg(process.pid, number)  # as a terminal or Slurm would: to every process
    finally:
        said = finish(process, 30)
    step = checkpoint_steps(tmp_path)[0]
    assert process.returncode == 128 + number and "Traceback" not in said
    assert f"saved at step {step:,}. Run the same command" in said and len(losses(tmp_path)) == step


@pytest.mark.parametrize(
    "number, processes, output",
    [(signal.SIGINT, 2, "pipe"), (signal.SIGTERM, 1, "pipe"), (signal.SIGHUP, 1, "terminal")],
)
def test_a_signal_saves_although_nobody_is_left_to_read_the_output(photos, tmp_path, number, processes, output):
    reader, writer = os.pipe() if output == "pipe" else pty.openpty()
    flags = *ENDLESS[:4], "--config", smooth.__file__, "--processes", processes
    process = start(photos, tmp_path, *flags, stdout=writer, stderr=writer)
    os.close(writer)
    try:
        while (
            b"step" not in os.read(reader, 2**16) or not (tmp_path / "metrics.jsonl").exists() or not losses(tmp_path)
        ):
            pass
        os.close(reader)
        os.killpg(process.pid, number)
    finally:
        finish(process, 30)
    assert process.returncode == 128 + number and checkpoint_steps(tmp_path)[0] == len(losses(tmp_path))


def test_a_signal_saves_although_the_output_has_stalled(photos, tmp_path):
    reader, writer = os.pipe()
    process = start(
        photos, tmp_path, *ENDLESS[:4], "--checkpoint-every", 999, "--config", smooth.__file__, stderr=writer
    )
    try:
        wait_for_step(process, tmp_path, 5)
        while select.select([], [writer], [], 0.5)[1]:  # until the pipe is full
            time.sleep(0.05)
        process.terminate()
    finally:
        finish(process, 30)
        os.close(reader), os.close(writer)
    assert process.returncode == 143 and checkpoint_steps(tmp_path)[0] == len(losses(tmp_path))


def test_a_hang_up_that_nohup_has_ignored_stays_ignored(photos, tmp_path, no_report):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(SMOOTH, data=photos, out=tmp_path, callbacks=[lambda row: signal.raise_signal(signal.SIGHUP)])
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert len(losses(tmp_path)) == SMOOTH.steps


SLOW_COMPILER = """
import ctypes, os, signal, sys, jax
from alexnet_jax.cli.main import main

def compile_for_ever(self, usual=jax.stages.Lowered.compile):
    if "jit_step" in self.as_text()[:40]:
        os.kill(os.getpid(), signal.SIGTERM)
        while True:  # in C, as XLA is
            ctypes.CDLL(None).sleep(100)
    return usual(self)

jax.stages.Lowered.compile = compile_for_ever
sys.exit(main())
"""


def test_a_signal_does_not_wait_for_the_compiler(photos, tmp_path):
    flags = "train", "--config", tiny.__file__, "--data", photos, "--out", tmp_path
    done = subprocess.run([sys.executable, "-c", SLOW_COMPILER, *flags], capture_output=True, text=True, timeout=90)
    assert done.returncode == 143 and "Stopped before the first step" in done.stderr


def test_kills_at_random_moments_change_nothing(photos, finished_run, tmp_path):
    rng, flags = random.Random(0), ("--checkpoint-every", 3, "--pack-dir", tmp_path / "packs")
    for step in (0, 8, 19, 31):
        process = start(photos, tmp_path / "run", *flags)
        if step:
            wait_for_step(process, tmp_path / "run", step)
        else:
            process.stderr.readline()  # it has begun to pack
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        finish(process)
    run_command(photos, tmp_path / "run", *flags)
    assert_same_run(tmp_path / "run", finished_run)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_two_runs_finish_a_pack_that_a_third_was_stopped_in(tmp_path, number):
    tiny.write_colours(data := tmp_path / "data", 1500)
    flags = "--pack-dir", tmp_path / "packs", "--stop-at", 2
    process = start(data, tmp_path / "a", *flags)
    while not any(path.stat().st_size for path in tmp_path.glob("packs/*/train.index")):
        assert process.poll() is None, finish(process)
        time.sleep(0.002)
    process.send_signal(number)
    assert ("same command" in finish(process)) == (number == signal.SIGINT)
    assert not list(tmp_path.glob("packs/*/pack.json"))
    for process in [start(data, tmp_path / name, *flags) for name in "ab"]:
        assert "Paused at step 2" in finish(process)
    (packed,) = tmp_path.glob("packs/*/pack.json")
    assert load(packed.parent, 10).fingerprint == load(data, 10).fingerprint
    assert losses(tmp_path / "a") == losses(tmp_path / "b")


def test_a_kill_during_a_save_changes_nothing(photos, finished_run, tmp_path):
    def saving():
        return any(not path.name.isdecimal() for path in tmp_path.glob("checkpoints/*"))

    process = start(photos, tmp_path, "--checkpoint-every", 1)
    try:
        wait_for_step(process, tmp_path, 4)
        while process.poll() is None:
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            if saving():
                break
            process.send_signal(signal.SIGCONT)
            time.sleep(0.005)
    finally:
        process.kill()
        finish(process)
    assert saving()
    run_command(photos, tmp_path)
    assert_same_run(tmp_path, finished_run)


FULL_DISK = """
import resource, sys
from alexnet_jax.cli.main import run
from alexnet_jax.training.loop import Loop

def advance(*arguments, usual=Loop.advance):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # less than a checkpoint's files, or than 29 rows
    return usual(*arguments)

Loop.advance = advance
sys.exit(run(sys.argv[1:]))
"""


@pytest.mark.parametrize("file, flags", [("a checkpoint", ["--log-every", "99"]), ("the log", [])])
def test_a_full_disk_leaves_the_last_checkpoint(photos, finished_run, tmp_path, file, flags):
    train(TINY, data=photos, out=tmp_path, stop_at=10, log_every=99, eval_every=99)
    flags = [*flags, "--checkpoint-every", "99", "--eval-every", "99", "--stop-at", "39"]
    command = [sys.executable, "-c", FULL_DISK, "train", "--config", tiny.__file__, "--data", photos, "--out", tmp_path]
    full = subprocess.run(command + flags, capture_output=True, text=True, timeout=120)
    assert full.returncode == 1 and f"Could not write {file}" in full.stderr and "Traceback" not in full.stderr
    assert checkpoint_steps(tmp_path) == [10]
    train(TINY, data=photos, out=tmp_path)
    assert losses(tmp_path)[1:] == losses(finished_run)[10:]


@pytest.mark.parametrize("place", ["device", "host"])
def test_a_run_moves_from_eight_devices_to_two_processes_and_has_the_losses_of_one(photos, smooth_run, tmp_path, place):
    train(SMOOTH, data=photos, out=tmp_path, fake_devices=8, mesh={"layout": "row"}, stop_at=4)
    flags = "--config", smooth.__file__, "--processes", 2, "--mesh.layout", "column", "--input.place", place
    run_command(photos, tmp_path, *flags)
    assert losses(tmp_path) == pytest.approx(losses(smooth_run), rel=1e-5)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("victim", ["worker", "launcher"])
def test_when_one_process_dies_all_do_and_the_run_resumes(photos, tmp_path, victim):
    process = start(photos, tmp_path, *ENDLESS, "--processes", 2)
    try:
        wait_for_step(process, tmp_path, 160)
        workers = psutil.Process(process.pid).children()
        listening = [c.laddr.ip for w in workers for c in w.net_connections() if c.status == psutil.CONN_LISTEN]
        (workers[1] if victim == "worker" else process).kill()
    finally:
        finish(process, 60)
    assert process.returncode != 0 and listening and all(ip.endswith("127.0.0.1") for ip in listening)
    assert_all_gone(workers)
    last = checkpoint_steps(tmp_path)[0] + 2
    run_command(photos, tmp_path, *ENDLESS, "--stop-at", last)
    assert [row["step"] for row in tiny.rows(tmp_path)] == list(range(1, last + 1))
