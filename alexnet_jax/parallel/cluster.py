"""Starting JAX: which devices this process gets, how it finds the others, and how it leaves them."""

import itertools
import os
import socket
import sys
import threading
import time
import warnings
import zlib
from contextlib import suppress
from functools import partial
from signal import SIGINT
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from alexnet_jax.console import note
from alexnet_jax.errors import UserError
from alexnet_jax.files import cache_folder
from alexnet_jax.gpus import installed_build, share, slurm_gpus, usable_gpus, why_gpus_are_unused

HEARTBEAT_SECONDS = 30  # a dead process takes the others down within about this long
LEAVING_SECONDS = 10  # a process that has failed or been stopped waits this long for the others to do the same
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}  # data still goes by NVLink, PCIe or memory
_barriers = itertools.count()


def start(fake_devices: int | None = None, cpu_devices: int = 1) -> list[Any]:
    """Every process's devices, host by host. All processes must call it."""
    cache_programs()
    if fake_devices:
        jax.config.update("jax_platforms", "cpu")
    if (wanted := fake_devices or cpu_devices) > max(1, jax.config.jax_num_cpu_devices):
        with suppress(RuntimeError):  # JAX has started already, with the devices that it has
            jax.config.update("jax_num_cpu_devices", wanted)
    if jax.config.jax_platforms != "cpu":
        _start_gpus()
    if fake_devices and (jax.default_backend() != "cpu" or jax.local_device_count() < fake_devices):
        raise UserError(
            f"JAX started before it could simulate {fake_devices} devices. Ask for them before anything else uses JAX, "
            "in a new Python process."
        )
    owned = [jax.local_devices(process)[:fake_devices] for process in range(jax.process_count())]
    if len(set(counts := [len(devices) for devices in owned])) > 1:
        raise UserError(f"The processes have {counts} devices. Give each the same number, as --gpus-per-task does.")
    if len(owned) > 1:
        _agree_about_the_cache()
    hosts = host_ids()
    return sorted(itertools.chain(*owned), key=lambda device: hosts.index(hosts[device.process_index]))


def _start_gpus() -> None:
    """If the machine has GPUs that JAX cannot use, say why: JAX blames the install, whatever the cause."""
    try:
        device = jax.local_devices()[0]
    except RuntimeError as error:
        if cause := why_gpus_are_unused():
            raise UserError(f"{cause} (JAX said: {str(error).splitlines()[0]})") from error
        raise
    if device.platform == "cpu":
        if cause := why_gpus_are_unused():
            note(f"Using the CPU. {cause}")
    elif build := installed_build():
        if float(device.compute_capability) < build.capability:  # CUDA starts on it, and then compiles nothing
            raise UserError(why_gpus_are_unused() or f"The {device.device_kind} is too old for this build of JAX.")
        if jax.process_count() == 1:  # NCCL listens on the network even then
            os.environ.update(NCCL_ON_LOOPBACK)


def cache_programs() -> None:
    """Compile each program once on this machine, unless the user has set up JAX's cache already."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # it only recompiles


def _agree_about_the_cache() -> None:
    """Keep the compilation cache only if all processes use one folder on one host.

    Only the first process writes to it, and on GPUs a process that compiles waits for all the others to autotune
    their share. So all must find a program there, or none. Across hosts even a shared folder cannot promise
    that, since a program's key includes the host's library versions and flags.
    """

    def use_cache(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    enabled = jax.config.jax_enable_compilation_cache
    use_cache(False)  # asking the others compiles a program too
    places = _allgather_hash(f"{socket.gethostname()} {jax.config.jax_compilation_cache_dir} {enabled}")
    use_cache(enabled and len(set(places)) == 1)


def host_ids() -> list[int]:
    """For each process, a number that those on the same host share."""
    return _allgather_hash(socket.gethostname())


def _allgather_hash(text: str) -> list[int]:
    return allgather(zlib.crc32(os.fsencode(text)) >> 1)


def allgather(value: int) -> list[int]:
    """Each process's `value`. All must call it."""
    if jax.process_count() == 1:
        return [value]
    return multihost_utils.process_allgather(np.int32(value)).tolist()


def barrier() -> None:
    """Returns once every process has called it."""
    allgather(0)


def wait_for_everyone(name: str) -> None:
    """A barrier for long waits: unlike a collective, it has no time limit and lets Python handle signals.

    If a process dies meanwhile, its missing heartbeat ends the others.
    """
    if jax.process_count() == 1:
        return
    from jax._src import distributed

    assert distributed.global_state.client
    store, folder = distributed.global_state.client, f"alexnet/{next(_barriers)}/{name}/"
    store.key_value_set(f"{folder}{jax.process_index()}", "here")
    while len(store.key_value_dir_get(folder)) < jax.process_count():
        time.sleep(0.05)


def join_slurm() -> None:
    """Join the other tasks, if srun started several and they have not joined yet.

    JAX alone would give each task only one GPU.
    """
    from jax._src import xla_bridge

    if _slurm_tasks() == 1 or jax.distributed.is_initialized():
        return
    if xla_bridge.backends_are_initialized():
        raise UserError(f"JAX started before this task could join the others. Call {__name__}.join_slurm() first.")
    _join(gpu_ids=slurm_gpus(), cluster_detection_method="slurm")


def refuse_processes_under_slurm() -> None:
    """Each of srun's tasks would start a run of its own, in the same folder."""
    if (tasks := _slurm_tasks()) > 1:
        raise UserError(
            f"srun has started {tasks} tasks, so --processes cannot start more. "
            "Leave it out, and give Slurm --ntasks-per-node instead."
        )


def _slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def join_local(port: int, index: int, count: int, use_gpus: bool) -> None:
    """Join the processes of `--processes`, on a share of this machine's cores or GPUs, over loopback only."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    gpus = usable_gpus() if use_gpus else 0
    if gpus % count:
        raise UserError(f"{count} processes cannot share {gpus} GPU(s) evenly. Change --processes.")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share(sorted(os.sched_getaffinity(0)), index, count))
    os.environ.update(NCCL_ON_LOOPBACK)
    address = f"127.0.0.1:{port}"
    gpu_ids = share(list(range(gpus)), index, count)
    _join(
        address, count, index, gpu_ids=gpu_ids, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # JAX has no public option for Gloo's address, and would listen on the host's own.
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    xla_bridge.register_backend_factory(
        "cpu", partial(xla_bridge.make_cpu_client, gloo), priority=0, fail_quietly=False
    )


def _join(*arguments: Any, gpu_ids: list[int], **options: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM
    options |= {"local_device_ids": gpu_ids or None, "heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
    jax.distributed.initialize(*arguments, **options)
    report = sys.excepthook

    def leave_and_report(kind: Any, error: BaseException, traceback: Any) -> None:
        leave_soon(128 + getattr(error, "number", SIGINT) if isinstance(error, KeyboardInterrupt) else 1)
        report(kind, error, traceback)

    sys.excepthook = leave_and_report


def leave_soon(status: int) -> None:
    """For a process that is about to exit early: see that it is gone within seconds, with this status.

    At its exit JAX waits five minutes for the other processes, which may in turn be waiting for this one.
    """
    if jax.distributed.is_initialized():
        timer = threading.Timer(LEAVING_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
