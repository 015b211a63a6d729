"""Running a job: from its first files to its model and results."""

from contextlib import ExitStack, closing
from dataclasses import asdict

import jax
from jax import P

from alexnet_jax.console import note
from alexnet_jax.console import progress as progress_bar
from alexnet_jax.errors import UserError
from alexnet_jax.inference.intervals import mean_over_classes, scores_by_source
from alexnet_jax.model.trained import Trained
from alexnet_jax.parallel.cluster import allgather, barrier
from alexnet_jax.store import folder as files
from alexnet_jax.store.checkpoints import Checkpoints, open_checkpoints
from alexnet_jax.store.metrics import MetricsLog
from alexnet_jax.training.job import Job
from alexnet_jax.training.loop import Loop
from alexnet_jax.training.monitor import Monitor
from alexnet_jax.training.progress import Progress
from alexnet_jax.training.signals import Stopped, Stops, handling_stops
from alexnet_jax.training.validation import Validator
from alexnet_jax.weights.files import write_native


def run_job(job: Job) -> bool:
    """Trains in a folder that has the job's record, and says whether the run reached its end."""
    stops = Stops(allgather)
    try:
        with handling_stops(stops.request), open_checkpoints(job.folder) as checkpoints:
            return _run(job, checkpoints, stops)
    except Stopped:
        saved = files.checkpoint_steps(job.folder)
        where = f"and saved at step {saved[0]:,}" if saved else "before the first step"
        note(f"Stopped {where}. Run the same command again to resume.")
        if not stops.error:
            raise
    except jax.errors.JaxRuntimeError as error:
        stops.error = error
    if "RESOURCE_EXHAUSTED" in str(stops.error):
        stream = "try --input.place host, or " if job.data and job.config.input.place != "host" else ""
        anew = "with another --out, " if files.checkpoint_steps(job.folder) else ""
        raise UserError(
            f"Out of device memory at a batch of {job.batch}: {stream}{anew}keep the batch with --accumulate "
            f"{2 * job.config.accumulate}, or use --batch-size {max(job.batch // 2, 1)}."
        ) from stops.error
    raise stops.error


def _run(job: Job, checkpoints: Checkpoints, stops: Stops) -> bool:
    with ExitStack() as stack:
        progress, log = Progress(job, checkpoints, stops), None
        if jax.process_index() == 0:
            log = stack.enter_context(closing(MetricsLog(job.folder, progress.step, progress.rows)))
        validator = stack.enter_context(closing(Validator(job, stops)))
        with progress_bar("Training", job.steps, progress.step, time_left=False) as show:
            loop = Loop(job, progress, validator, Monitor(job, log, show, stops), stops)
            loop.run()
        if finished := progress.step >= job.steps:
            checkpoints.wait()
            _finish(job, loop)
            checkpoints.keep_only_newest()
        if stops.error:  # from a callback, at the very last row
            raise stops.error
    checkpoints.wait()
    if not finished:
        note(f"Paused at step {progress.step:,}. Run the same command without --stop-at to resume.")
    return finished


def _finish(job: Job, loop: Loop) -> None:
    """Scores the run's model on every held-out split, and writes model.safetensors and results.json."""
    progress, splits = loop.progress, loop.validator.splits
    step, weights = progress.best_step or job.steps, progress.best or progress.weights
    scores = {name: loop.score(weights, step, name) for name in splits}
    if job.config.ten_crop:
        scores |= {f"{name}, ten crops": loop.validator(weights, name, ten_crop=True) for name in splits}
    if jax.process_count() > 1:
        weights = jax.jit(lambda weights: weights, out_shardings=job.sharded.on(P()))(weights)
    if jax.process_index() == 0:
        record, layout, (params, stats) = job.record, job.plan.layout, jax.device_get(weights)
        trained = Trained(record.network, params, stats, record.classes, record.preprocessing)
        write_native(trained, job.folder / files.MODEL)
        results = {
            "step": step,
            "scores": {name: asdict(value) for name, value in scores.items()},
            "chosen_on": "val" if step != job.steps else None,
            "mesh": {"layout": job.plan.name, "data": layout.data, "model": layout.model},
        }
        if progress.cross_validation:
            results["cross_validation"] = progress.cross_validation
        if overall := mean_over_classes(scores_by_source(results)):
            results["mean_over_classes"] = asdict(overall)
        files.write_json(job.folder / files.RESULTS, results)
    barrier()
