import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import pytest

from alexnet_jax.errors import UserError
from alexnet_jax.gpus import BUILDS
from alexnet_jax.parallel import cluster


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock())
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: initialize.called)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return initialize


def test_a_slurm_task_joins_once_with_its_share_and_starts_no_processes(initialize, monkeypatch):
    os.environ |= {"SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_TASKS_PER_NODE": "4,2", "SLURM_NODEID": "0"}
    os.environ |= {"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    jax.devices()
    with pytest.raises(UserError, match=r"join_slurm\(\) first"):
        cluster.join_slurm()
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    cluster.join_slurm()
    cluster.join_slurm()
    assert [call.kwargs["local_device_ids"] for call in initialize.call_args_list] == [[3]]
    with pytest.raises(UserError, match=r"6 tasks.*--ntasks-per-node"):
        cluster.refuse_processes_under_slurm()


@pytest.mark.parametrize("variables", [{}, {"SLURM_NTASKS": "4"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_lone_process_keeps_all_its_devices_and_joins_nobody(initialize, variables):
    os.environ |= variables
    cluster.refuse_processes_under_slurm()
    cluster.join_slurm()
    assert not initialize.called and len(cluster.start()) == 8


def test_processes_with_unequal_shares_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(jax, "local_devices", lambda process: jax.devices()[: 1 + process // 2])
    with pytest.raises(UserError, match=r"\[1, 1, 2\] devices"):
        cluster.start()


def test_a_gpu_that_cannot_be_used_is_explained_and_one_that_can_keeps_nccl_on_loopback(initialize, monkeypatch):
    def start(first_device):
        monkeypatch.setattr(jax, "local_devices", Mock(side_effect=[first_device]))
        cluster._start_gpus()

    monkeypatch.setattr(cluster, "why_gpus_are_unused", lambda: "The cause.")
    monkeypatch.setattr(cluster, "installed_build", lambda: BUILDS[0])
    monkeypatch.setattr(cluster, "note", note := Mock())
    for failure in (RuntimeError("Unable to initialize"), [SimpleNamespace(platform="gpu", compute_capability="7.0")]):
        with pytest.raises(UserError, match="The cause"):
            start(failure)
    start([SimpleNamespace(platform="cpu")])
    note.assert_called_once_with("Using the CPU. The cause.")
    assert "NCCL_SOCKET_IFNAME" not in os.environ
    start([SimpleNamespace(platform="gpu", compute_capability="10.0")])
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"


MEMBER = """
import os, socket, sys, time
import jax
from alexnet_jax.parallel import cluster

port, index, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
cluster.LEAVING_SECONDS = 0.5
cluster.join_local(port, index, 2, use_gpus=False)
print(os.environ["NCCL_SOCKET_IFNAME"])
for host, cache in [("a", "shared"), (f"a{index}", "shared"), ("a", f"own{index}")]:
    socket.gethostname = lambda: host
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", f"{folder}/{cache}")
    cluster.start()
    print(jax.config.jax_enable_compilation_cache, flush=True)
for turn in range(2):  # each is late once, at barriers of one name
    if index == turn:
        time.sleep(0.3)
        open(f"{folder}/{turn}", "w").close()
    cluster.wait_for_everyone("packing")
    print(os.path.exists(f"{folder}/{turn}"), flush=True)
if index == 1:
    raise ValueError("a fault in the user's script")
time.sleep(100)
"""


@pytest.mark.slow
def test_two_processes_agree_about_the_cache_and_wait_for_each_other_until_one_fails(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    commands = [[sys.executable, "-c", MEMBER, str(port), str(index), tmp_path] for index in (0, 1)]
    first, second = (subprocess.Popen(command, **pipes) for command in commands)
    try:
        output, errors = second.communicate(timeout=80)
        assert second.returncode == 1 and "a fault in the user's script" in errors
    finally:
        first.kill(), second.kill()
    expected = ["=lo", *("True", "False", "False"), *("True", "True")]
    for said in (output, first.communicate()[0]):
        assert [line for line in said.splitlines() if "Gloo" not in line] == expected


@pytest.mark.parametrize(
    "signal, status, requeued",
    [("USR1", 143, True), ("USR1", 1, True), ("USR1", 0, False), ("", 143, True), ("TERM", 143, False), ("", 1, False)],
    ids=["time limit", "time limit, unsaved", "finished just in time", "preempted", "cancelled", "failed"],
)
def test_the_batch_script_waits_for_its_tasks_and_requeues_an_interrupted_run(tmp_path, signal, status, requeued):
    """Stand-ins for Slurm's commands. benchmarks/slurm.py runs these cases on a real Slurm."""
    commands = {
        "srun": f"{f'kill -{signal} $PPID' if signal else ''}\nsleep 0.2; touch saved; exit {status}",
        "scancel": 'echo "$@" > cancelled',
        "scontrol": 'echo "$@" > requeued',
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "launch" / "slurm.sbatch"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", script, "--config", "imagenet_8gpu"], cwd=tmp_path, env=environment, timeout=30)
    assert (tmp_path / "saved").exists() and (tmp_path / "requeued").exists() == requeued
    assert done.returncode == (0 if requeued else status)
    assert signal != "USR1" or (tmp_path / "cancelled").read_text() == "--signal=TERM 7\n"
