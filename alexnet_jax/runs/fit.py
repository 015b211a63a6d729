"""`fit`: a model, an optimizer and data, to a finished run folder."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax import P

from alexnet_jax import allocator
from alexnet_jax.config import Config, Schedule, changed
from alexnet_jax.console import console, note
from alexnet_jax.data import cache
from alexnet_jax.data.memory import is_in_memory
from alexnet_jax.errors import UserError
from alexnet_jax.model.module import AlexNet
from alexnet_jax.parallel import cluster
from alexnet_jax.runs.opening import in_turn
from alexnet_jax.runs.resuming import refuse_changes, refuse_other_run
from alexnet_jax.runs.settle import settle
from alexnet_jax.runs.summary import describe_results, describe_run, length
from alexnet_jax.store import folder as files
from alexnet_jax.store.checkpoints import prove_checkpoints
from alexnet_jax.store.seen import write_seen
from alexnet_jax.training.job import Job
from alexnet_jax.training.run import run_job
from alexnet_jax.training.signals import handling_stops, stop_now
from alexnet_jax.training.stages import plan_stages


def fit(
    model: AlexNet,
    optimizer: Any,
    data: Any,
    *,
    val: Any = None,
    layout: str | type | None = None,
    loss: Callable[..., Any] | None = None,
    transform: Callable[..., Any] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    **options: Any,
) -> Path:
    """Train a model on the devices that JAX has, or resume its run.

        run = fit(AlexNet("small"), optax.lion(1e-4), (images, labels), steps=1000, batch_size=128, out="runs/mine")

    Args:
      model: what to train. Its classes are the data's, unless it names a number.
      optimizer: an optax optimizer. Or one that takes its rate from the options `learning_rate` and `schedule`:
        a function of the rate, such as `optax.lion`, or a `config.Optimizer`.
      data: anything that `--data` takes; `(images, labels)` as uint8 (N, H, W, 3) and integers; or a
        `grain.MapDataset` of {"image", "label"}, whose other keys reach the batch.
      val: validation images, in any of those forms. None: those that a source has, or holds out.
      layout: a layout's name, or a subclass of `Layout`. None: the planner's choice.
      loss: `loss(logits, batch)`, for each example. `batch["image"]` is the network's input. None: cross-entropy.
      transform: `transform(batch, key)`, which gives a batch. It runs on the devices, on the global batch.
      callbacks: each is called with every row of metrics.jsonl, in the first process.
      **options: any other field of `Config`, such as `steps`, `batch_size`, `out`, `init`, `augment` or `stages`.

    Returns:
      The run folder, which `load` opens.
    """
    if not isinstance(model, AlexNet):
        raise UserError(f"fit trains an AlexNet, not {type(model).__name__}. Put your own modules in its table.")
    in_memory = is_in_memory(data)
    options |= {"model": model.config, "optimizer": optimizer, "data": None if in_memory else data}
    options |= {"loss": loss, "transform": transform, "callbacks": callbacks}
    config = changed(Config(), options | ({} if layout is None else {"mesh.layout": layout}))

    with allocator.tuned(), ExitStack() as stack:
        with handling_stops(stop_now):  # there is nothing to save yet
            cluster.join_slurm()
            devices = cluster.start(config.fake_devices, config.mesh.cpu_devices)
            first = jax.process_index() == 0
            console.quiet |= not first
            job = settle(
                config,
                devices,
                classes=model.classes and model.network.classes,
                images=data if in_memory else None,
                val=val,
            )
            if first:
                stack.enter_context(files.claimed(job.folder))
                _reopen(job)
            cluster.barrier()
        if files.is_finished(job.folder):
            note(f"{job.folder} is finished, after {length(job)}. --extend with more of either goes on from there.")
        elif not _train(job, first):
            return job.folder
        if first:
            _report(job)
            for pack in _packs(job):
                cache.release(pack, job.folder)
            describe_results(job, own_splits=val is None)
    return job.folder


def _reopen(job: Job) -> None:
    """Checks the folder again, now that it is locked: another run may have used it while this one packed."""
    if earlier := files.earlier_run(job.folder):
        refuse_changes(job.folder, earlier, job.config)
        refuse_other_run(job.folder, earlier, job.record)
        if earlier.config.steps != job.steps:
            if not files.checkpoint_steps(job.folder):
                raise UserError(f"{job.folder} has no checkpoint left to extend. Start from it with --init instead.")
            (job.folder / files.RESULTS).unlink(missing_ok=True)
            effect = "The last stage's schedule stretches to it, so a learning rate that had decayed rises again."
            if not isinstance(plan_stages(job)[-1].schedule, Schedule):
                effect = "Your own learning rate goes on as given. If it decays, give it a schedule of the new length."
            note(f"Extending the run from {earlier.config.steps:,} to {job.steps:,} steps. {effect}")


def _train(job: Job, first: bool) -> bool:
    describe_run(job)
    with handling_stops(stop_now):
        if not files.checkpoint_steps(job.folder):
            prove_checkpoints(job.folder, job.sharded.on(P()))
        if first:
            _write_beginning(job)
        for pack in _packs(job):
            in_turn(partial(cache.hold, pack, job.folder))  # each host may have a copy of its own
    return run_job(job)


def _write_beginning(job: Job) -> None:
    files.write_record(job.folder, replace(job.record, config=replace(job.config, extend=False)))
    if not files.checkpoint_steps(job.folder):  # an earlier start, perhaps on other images, left nothing trained
        (job.folder / files.SEEN).unlink(missing_ok=True)
    if job.data:
        files.write_json(job.folder / files.SPLIT, job.data.record())
        digests = {name: split.rows["digest"] for name, split in job.data.splits.items()}
        write_seen(job.folder, digests, inherited_from=job.config.init)


def _packs(job: Job) -> list[Path]:
    """The folders of the packs that the run reads."""
    splits = job.data.splits.values() if job.data else ()
    return list(dict.fromkeys(split.path.parent for split in splits if split.path))


def _report(job: Job) -> None:
    """Writes the report unless it is up to date. A kill may have come between the model and its page."""
    page, model = job.folder / files.REPORT, job.folder / files.MODEL
    if page.exists() and page.stat().st_mtime >= model.stat().st_mtime:
        return

    from alexnet_jax.report.page import write_report  # matplotlib is slow to import

    try:
        write_report([job.folder], job.data)
    except UserError as error:
        note(f"The run is finished, but has no new report. {error}")
