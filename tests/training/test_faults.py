"""The real command, under signals, kills, a full disk and several processes."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest

from alexnet_jax import train
from alexnet_jax.config import override
from alexnet_jax.runs.folder import checkpoint_steps
from tests import tiny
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
            assert "Another run is using" in finish(start(photos, tmp_path, *ENDLESS))
        os.killpg(process.pid, number)  # as a terminal or Slurm would: to every process
    finally:
        said = finish(process, 30)
    step = checkpoint_steps(tmp_path)[0]
    assert process.returncode == 128 + number and "Traceback" not in said
    assert f"saved at step {step:,}. Run the same command" in said and len(losses(tmp_path)) == step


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


def test_a_full_disk_leaves_the_last_checkpoint(photos, finished_run, tmp_path):
    quiet = {"log_every": 99, "eval_every": 99}
    train(TINY, data=photos, out=tmp_path, stop_at=10, **quiet)
    limit = (tmp_path / "config.json").stat().st_size + 100  # less than a checkpoint's files
    script = f"import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}));"
    script += "runpy.run_module('alexnet_jax', run_name='__main__')"
    flags = "--config", tiny.__file__, "--data", photos, "--out", tmp_path, "--log-every", "99"
    full = subprocess.run([sys.executable, "-c", script, "train", *flags], capture_output=True, text=True)
    assert full.returncode == 1 and "Could not write a checkpoint" in full.stderr and "Traceback" not in full.stderr
    assert checkpoint_steps(tmp_path) == [10]
    train(TINY, data=photos, out=tmp_path)
    assert losses(tmp_path)[1:] == losses(finished_run)[10:]


def test_two_processes_give_the_losses_of_one(photos, finished_run, tmp_path):
    run_command(photos, tmp_path, "--processes", 2, "--mesh.layout", "row")
    assert losses(tmp_path)[:15] == pytest.approx(losses(finished_run)[:15], rel=1e-3)
    assert (tmp_path / "model.safetensors").exists()


def test_a_run_moves_from_eight_devices_to_two_processes_to_one_device(photos, finished_run, tmp_path):
    train(override(TINY, {"mesh.layout": "row"}), data=photos, out=tmp_path, fake_devices=8, stop_at=4)
    run_command(photos, tmp_path, "--processes", 2, "--mesh.layout", "column", "--stop-at", 8)
    train(TINY, data=photos, out=tmp_path, stop_at=12)
    assert losses(tmp_path) == pytest.approx(losses(finished_run)[:12], rel=1e-3)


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
