"""`train`: a run from its config to its finished folder."""

import math
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
from jax import P

from alexnet_jax.config import Config, load_config, override, validate
from alexnet_jax.console import console, note, progress
from alexnet_jax.errors import UserError
from alexnet_jax.model.trained import Trained
from alexnet_jax.parallel import cluster
from alexnet_jax.store import folder as files
from alexnet_jax.store.checkpoints import Checkpoints, Damaged
from alexnet_jax.store.metrics import MetricsLog
from alexnet_jax.training.job import Job, run_folder, settle
from alexnet_jax.training.loop import Loop
from alexnet_jax.training.processes import run_processes
from alexnet_jax.training.signals import Stopped, handling_stops, stop_now
from alexnet_jax.training.summary import describe, describe_results
from alexnet_jax.weights.files import write_native


def train(config: Config | str | Path, **overrides: Any) -> Path:
    """Train or resume a config (or its name, or its file), and return the run folder."""
    config = validate(override(config if isinstance(config, Config) else load_config(config), overrides))
    if config.processes > 1:
        run_processes(train_here, config)
    else:
        cluster.join_slurm()
        train_here(config)
    return run_folder(config)


def train_here(config: Config) -> None:
    """This process's part of the run."""
    with handling_stops(stop_now):  # there is nothing to save yet
        devices = cluster.start(config.fake_devices, config.mesh.cpu_devices)
        first = jax.process_index() == 0
        console.quiet |= not first
        job = settle(config, devices, files.earlier_run(run_folder(config)))
    with ExitStack() as stack:
        if first:
            stack.enter_context(files.claimed(job.folder))
            if earlier := files.earlier_run(job.folder):  # another run may have saved while this one packed
                files.refuse_changes(job.folder, earlier.config, job.config)
        cluster.everyones(0)
        if files.is_finished(job.folder):
            note(f"{job.folder} is finished.")
        elif not _train(job, first, stack):
            return
        if first:
            _report(job)
            describe_results(job)


def _train(job: Job, first: bool, stack: ExitStack) -> bool:
    """Whether the run reached its end."""
    describe(job)
    if first:
        files.write_record(job.folder, job.record)
        if job.data:
            files.write_json(job.folder / files.SPLIT, job.data.record())
    checkpoints = stack.enter_context(closing(Checkpoints(job.folder)))
    try:
        loop = Loop(job, checkpoints)
        if first:
            loop.log = stack.enter_context(closing(MetricsLog(job.folder, loop.progress.step, loop.progress.rows)))
        with handling_stops(lambda number: setattr(loop, "signal", number)):
            try:
                with progress("Training", job.steps, loop.progress.step) as loop.show:
                    loop.run()
                if loop.progress.step >= job.steps:
                    _finish(job, loop, first)
                    return True
            except Stopped:
                checkpoints.wait()
                note(f"Stopped and saved at step {loop.progress.step:,}. Run the same command again to resume.")
                raise
            checkpoints.wait()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"Out of device memory at a batch of {job.batch}. Keep the batch with --accumulate "
            f"{2 * job.config.accumulate}, or use --batch-size {max(job.batch // 2, 1)}."
        ) from error
    note(f"Paused at step {loop.progress.step:,}. Run the same command without --stop-at to resume.")
    return False


def _clearly_below_the_best(loop: Loop) -> bool:
    """By more than a standard error. On a few validation images, the best of many scores is mostly luck."""
    last = loop.score("val")
    return loop.progress.best_top1 - last.top1 > math.sqrt(last.top1 * (1 - last.top1) / last.count)


def _finish(job: Job, loop: Loop, first: bool) -> None:
    """Score the run's model on what has not scored them yet, and write them where they are quick to load."""
    step, weights, validator = job.steps, loop.state.average or loop.state.weights, loop.validator
    loop.checkpoints.wait()
    if (best := loop.progress.best_step) and _clearly_below_the_best(loop):
        shapes, tree = loop.phases[-1].step.state_shapes.weights, "average" if job.config.average else "weights"
        try:
            step, weights = best, loop.checkpoints.restore(best, tree, shapes)
        except Damaged as damage:
            note(f"{damage} It was the best; the run's model is its last instead.")
    scores = {name: loop.scores.get((step, name)) or validator(weights, name) for name in validator.splits}
    if job.config.ten_crop:
        scores |= {f"{name}, ten crops": validator(weights, name, ten_crop=True) for name in validator.splits}
    if not weights.params["conv1"]["kernel"].is_fully_addressable:
        weights = jax.jit(lambda weights: weights, out_shardings=job.model.on(P()))(weights)
    if first:
        record, (params, stats) = job.record, jax.device_get(weights)
        trained = Trained(record.network, params, stats, record.classes, record.preprocessing)
        write_native(trained, job.folder / files.MODEL)
        results = {"step": step, "scores": {name: asdict(value) for name, value in scores.items()}}
        mesh = {"layout": job.plan.name, "data": job.plan.layout.data, "model": job.plan.layout.model}
        files.write_json(job.folder / files.RESULTS, results | {"mesh": mesh})


def _report(job: Job) -> None:
    """Unless the page is up to date: a kill may have come between the model and its page."""
    page, model = job.folder / files.REPORT, job.folder / files.MODEL
    if page.exists() and page.stat().st_mtime >= model.stat().st_mtime:
        return

    from alexnet_jax.report.page import write_report

    try:
        write_report([job.folder], job.data)
    except UserError as error:
        note(f"The run is finished, but has no new report. {error}")
