"""`--processes N`: start them on this machine, pass signals on, and let none outlive another."""

import json
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from alexnet_jax.config import Config
from alexnet_jax.errors import Diverged, UserError
from alexnet_jax.parallel import cluster
from alexnet_jax.training.signals import Stopped, handling_stops

STOPPED = 75  # a worker's status after it has saved on a signal


@dataclass(frozen=True)
class Orders:
    work: bytes  # the task and its config, pickled with the user's functions and classes
    path: list[str]  # where those are imported from
    port: int
    index: int
    count: int
    use_gpus: bool
    answer: str  # the file to write it to


def run_processes(task: Callable[[Config], Any], config: Config) -> Any:
    """Run `task(config)` in each, and return the first one's result, which travels as JSON."""
    cluster.refuse_processes_under_slurm()
    try:
        work, count, use_gpus = cloudpickle.dumps((task, config)), config.processes, not config.fake_devices
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"The config cannot go to other processes ({error}). Open files inside your functions."
        ) from error
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        workers = [_start(Orders(work, sys.path, port, i, count, use_gpus, f"{scratch}/{i}")) for i in range(count)]
        signals: list[int] = []

        def pass_on(number: int) -> None:
            signals.append(number)
            for worker in workers:
                worker.send_signal(number)

        try:
            with handling_stops(pass_on):
                statuses = _wait(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
        answers = [json.loads(path.read_text()) for path in sorted(Path(scratch).glob("[0-9]*"))]
    for answer in answers:
        if "error" in answer:
            raise (Diverged if answer["diverged"] else UserError)(answer["error"])
    if signals:
        raise Stopped(signals[0])
    for index, status in enumerate(statuses):
        if status and status != STOPPED:
            raise UserError(
                f"Process {index} died (status {status}), so the others were stopped. The same command resumes."
            )
    if STOPPED in statuses:
        raise Stopped
    return answers[0]["result"]


def _wait(workers: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Their statuses, once all have ended or one has failed."""
    while None in (statuses := [worker.poll() for worker in workers]) and set(statuses) <= {None, 0, STOPPED}:
        time.sleep(0.05)
    return statuses


def _start(orders: Orders) -> subprocess.Popen[bytes]:
    """Its orders go through standard input, which stays open for as long as this process lives."""
    worker = subprocess.Popen([sys.executable, "-P", "-m", "alexnet_jax.runs.worker"], stdin=subprocess.PIPE)
    assert worker.stdin
    pickle.dump(orders, worker.stdin)
    worker.stdin.flush()
    return worker
