"""Timing the planner's candidates on the devices at hand."""

import statistics
import tempfile
import time
from dataclasses import replace

import jax
import numpy as np

from alexnet_jax.allocator import scratch_kept
from alexnet_jax.config import Config, override
from alexnet_jax.console import console, note
from alexnet_jax.errors import UserError
from alexnet_jax.parallel import cluster
from alexnet_jax.parallel.planner import compare
from alexnet_jax.parallel.sharded import make_mesh
from alexnet_jax.runs.settle import hardware_at_hand, hardware_name, settle
from alexnet_jax.training.inputs import noise
from alexnet_jax.training.job import Job
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import plan_stages
from alexnet_jax.training.start import first_weights
from alexnet_jax.training.step import RATES

TIMED_STEPS = 5


def measure(config: Config) -> tuple[str, str, dict[str, float]]:
    """The nearest named hardware, the precision, and each plan's median seconds a step on `config.mesh.devices`."""
    wanted = config.mesh.devices or 1
    devices = cluster.start(config.fake_devices, cpu_devices=wanted // config.processes)
    console.quiet |= jax.process_index() > 0
    if len(devices) < wanted or (config.processes > 1 and len(devices) > wanted):
        raise UserError(f"--measure needs {wanted} devices, and JAX found {len(devices)}. Change --devices.")
    devices, seconds = devices[:wanted], {}
    with tempfile.TemporaryDirectory() as nowhere:
        job = settle(override(config, {"data": "synthetic", "out": nowhere}), devices)
    for plan in compare(job.record.network, config.mesh, wanted, job.batch, job.precision, hardware_at_hand(devices)):
        note(f"Timing {plan}")
        sharded = replace(job.sharded, layout=plan.layout, mesh=make_mesh(devices, plan.layout))
        seconds[str(plan)] = step_seconds(replace(job, plan=plan, sharded=sharded))
    return hardware_name(devices), job.precision, seconds


def step_seconds(job: Job) -> float:
    """The median of a few steps of the last stage, on noise."""
    stage, times = plan_stages(job)[-1], []
    inputs, shardings = noise(job, stage), job.sharded.shardings(stage.step.state_shapes)
    state = jax.jit(stage.step.begin, out_shardings=shardings)(first_weights(job, Stops(cluster.allgather)))
    step, batch = stage.step.trace(inputs.cut, inputs.shapes).lower().compile(), next(inputs.start(0)).result()
    controls, tally = stage.step.controls(0, np.zeros(RATES, np.float32)), stage.step.blank_tally()
    with scratch_kept():
        for _ in range(1 + TIMED_STEPS):
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, tally, batch, controls))
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
