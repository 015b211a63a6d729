import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest

from alexnet_jax.parallel import cluster


@pytest.mark.parametrize(
    "tasks, visible, local_id, claimed",
    [(2, "0,1,2,3", 0, [0, 1, 2, 3]), (8, "0,1,2,3", 2, [2]), (4, "0,1,2,3", 1, [2, 3]), (8, "0", 2, [0])],
    ids=["one task a node", "one a GPU", "two a node", "one a GPU, bound by Slurm"],
)
def test_slurm_tasks_claim_every_gpu_once(monkeypatch, tasks, visible, local_id, claimed):
    job = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": 2, "SLURM_GPUS_ON_NODE": 4}
    for name, value in (job | {"SLURM_LOCALID": local_id, "CUDA_VISIBLE_DEVICES": visible}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock())
    cluster.join_slurm()
    assert initialize.call_args.kwargs["local_device_ids"] == claimed


@pytest.mark.parametrize("variables", [{}, {"SLURM_NTASKS": "4"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_lone_process_keeps_all_its_devices_and_joins_nobody(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock())
    cluster.join_slurm()
    assert not initialize.called and len(cluster.start()) == 8


@pytest.mark.parametrize("warned, status, requeued", [(True, 143, True), (True, 0, False), (False, 1, False)])
def test_the_batch_script_requeues_only_a_run_that_it_stopped(tmp_path, warned, status, requeued):
    """Stand-ins for Slurm's commands: srun sends the time limit's warning, and waits to be told to stop."""
    wait = f'trap "exit {status}" USR2; echo $$ > srun.pid; kill -USR1 $PPID; for _ in $(seq 99); do sleep 0.1; done'
    commands = {
        "srun": wait if warned else f"exit {status}",
        "scancel": 'echo "$@" > cancelled; kill -USR2 $(cat srun.pid)',
        "scontrol": 'echo "$@" > requeued',
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "launch" / "slurm.sbatch"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "PYTHON": sys.executable}
    done = subprocess.run(["bash", script, "--config", "imagenet_8gpu"], cwd=tmp_path, env=environment, timeout=30)
    assert (tmp_path / "requeued").exists() == requeued
    assert done.returncode == (0 if requeued else status)
    assert not warned or (tmp_path / "cancelled").read_text() == "--signal=TERM 7\n"
