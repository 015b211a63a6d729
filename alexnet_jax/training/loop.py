"""The host loop: steps, and between them evaluations and checkpoints. Every process runs the same one."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict
from typing import Any

import jax
import numpy as np

from alexnet_jax.allocator import release_free_memory, scratch_kept
from alexnet_jax.console import note
from alexnet_jax.errors import Diverged
from alexnet_jax.feed.training import Feed
from alexnet_jax.inference.scores import Scores
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import runs_ahead
from alexnet_jax.training.folds import cross_validate, needs_folds
from alexnet_jax.training.health import Window
from alexnet_jax.training.inputs import open_feed, stage_inputs
from alexnet_jax.training.job import Job
from alexnet_jax.training.monitor import Monitor
from alexnet_jax.training.progress import Progress
from alexnet_jax.training.signals import POLL_SECONDS, Stopped, Stops, compiling
from alexnet_jax.training.stages import PlannedStage
from alexnet_jax.training.step import RATES, Controls, Tally
from alexnet_jax.training.validation import Validator

NOTHING, SAVE, STOP = range(3)  # what a process may ask of all, through the step
CHECKPOINT_SECONDS = 300  # by default
READ_SECONDS, MOST_UNREAD = 0.05, 16  # the host reads the tally this often, and at least every so many steps
EVALUATION_STEPS, EVALUATION_RATIO = 100, 10  # by default, at least so many steps and images trained for each scored

type Compiled = Callable[..., tuple[Any, Tally]]
type Readback = tuple[int, Tally, Window, float]  # a step's number, and the tally, times and learning rate up to it


class Loop:
    def __init__(self, job: Job, progress: Progress, validator: Validator, monitor: Monitor, stops: Stops) -> None:
        self.job, self.progress, self.validator, self.monitor, self.stops = job, progress, validator, monitor, stops
        self.scores: dict[int, Scores] = {}  # of the watched split, by step
        self.tracing = job.config.profile
        # Processes must read at the same steps, so this goes by the predicted time and not by a clock.
        self.read_every = max(1, min(MOST_UNREAD, int(READ_SECONDS / job.plan.cost.predicted_seconds)))
        self.save_at = time.monotonic() + CHECKPOINT_SECONDS
        self.between_dispatches: Callable[[], None] = lambda: None
        self.clock = 0.0  # when the tally was last read

    def run(self) -> None:
        """To the end or to --stop-at. A request to stop raises Stopped, after saving."""
        progress, last = self.progress, min(self.job.steps, self.job.config.stop_at or self.job.steps)
        feed, self.validator.promised_bytes = open_feed(self.job, progress.stages[progress.stage :])
        with closing(feed) if feed else nullcontext():
            while True:
                with ExitStack() as stack:  # closed after saving, since an input that has stalled may never close
                    try:
                        self.run_stage(progress.stages[progress.stage], feed, last, stack)
                        if progress.step >= last:
                            break
                        stack.close()
                        progress.next_stage()
                    except Stopped:
                        self.save()
                        raise
        self.save()

    def run_stage(self, stage: PlannedStage, feed: Feed | None, last: int, stack: ExitStack) -> None:
        progress, end = self.progress, min(stage.steps.stop, last)
        self.between_steps(stage)  # a signal may have cut this step's evaluation short
        if progress.step >= end:
            return
        inputs = stage_inputs(self.job, stage, feed, progress.state.weights, self.stops)
        program = compiling(stage.step.trace(inputs.cut, inputs.shapes))  # while the data loads
        if min(self.due(stage, progress.step)[:2]) <= end:
            self.validator.compile(progress.state.weights)
        batches: Iterator[Future[Any]] = stack.enter_context(closing(inputs.start(progress.step)))
        if not stage.step.cached:
            self.validator.promised_bytes = 0  # the training images are on the devices now
        step = self.stops.result(program)
        if self.validator.compiling:  # or it would take cores from the first steps
            self.stops.result(self.validator.compiling)
        if progress.step == 0 and inputs.features and self.job.data and needs_folds(self.job.data):
            scores = cross_validate(self.job, stage, step, progress.state, inputs.features(), self.stops)
            progress.cross_validation = asdict(scores) if scores else None
        self.idle_seconds(first := next(batches))  # starting the input is not waiting for it
        batches, sizes = itertools.chain([first], batches), step.memory_analysis()
        self.between_dispatches = stack.enter_context(
            scratch_kept(sizes.temp_size_in_bytes, sizes.output_size_in_bytes)
        )
        while progress.step < end:
            until = min(*self.due(stage, progress.step), end)
            if self.tracing and self.advance(stage, step, batches, min(until - 1, progress.step + 2)) != STOP:
                trace = jax.profiler.trace(self.job.folder, create_perfetto_trace=True)
                with trace if self.monitor.log else nullcontext():
                    request = self.advance(stage, step, batches, min(until, progress.step + 3))
                self.tracing = False
            else:
                request = self.advance(stage, step, batches, until)
            self.stops.check()
            self.between_steps(stage, save=request == SAVE)

    def due(self, stage: PlannedStage, after: int) -> tuple[int, int, int]:
        """The next steps that are followed by a check for a plateau, by an evaluation and by a checkpoint."""
        job, end, epoch = self.job, stage.steps.stop, self.job.epoch_steps

        def following(every: int, origin: int = 0) -> int:
            return after + every - (after - origin) % every

        scored = len(self.validator.splits.get(self.validator.watched or "", ()))
        usual = epoch * math.ceil(max(EVALUATION_STEPS, EVALUATION_RATIO * scored / job.batch) / epoch)
        evaluation = following(job.config.eval_every or usual)
        # Steps on cached features are tiny. And an epoch's steps are rounded, so one may end just short of the run.
        if not job.config.eval_every and (stage.step.cached or not scored or end - evaluation <= usual // 10):
            evaluation = end
        plateau = following(epoch, stage.span.start) if stage.watches_plateaus else end + 1
        return plateau, min(evaluation, plateau, end), min(following(job.config.checkpoint_every or end), end)

    def advance(self, stage: PlannedStage, step: Compiled, batches: Iterator[Future[Any]], until: int) -> int:
        """Steps up to `until`, or until a process asks for something else, which is returned.

        The host only dispatches. It reads the tally every few steps: on an accelerator the one before the latest,
        so that the device never waits for it.
        """
        progress, stops, ahead, log_every = self.progress, self.stops, runs_ahead(), self.job.config.log_every
        blank = jax.tree.map(self.job.sharded.replicate, stage.step.blank_tally())
        tally, unread, pending, request, rate = blank, Window(), deque[Readback](), NOTHING, 0.0
        controls = self.controls(stage)
        self.clock = time.perf_counter()
        try:
            while progress.step < until and not request and not (stops.alone and stops.number):
                if not (coming := next(batches)).done():
                    unread.waited += self.idle_seconds(coming)
                if coming.exception():
                    with stops.saving_first():
                        coming.result()
                rate, control = next(controls)
                progress.state, tally = step(progress.state, tally, coming.result(), control)
                progress.step += 1
                unread.steps += 1
                if not ahead:
                    tally.loss.block_until_ready()
                    self.between_dispatches()
                if progress.step % self.read_every == 0 or progress.step % log_every == 0:
                    pending.append((progress.step, tally, unread, rate))
                    tally, unread = blank, Window()
                    request = self.read_back(stage, *pending.popleft()) if len(pending) > ahead else NOTHING
        except Stopped:
            request = STOP
        if unread.steps:
            pending.append((progress.step, tally, unread, rate))
        for late in pending:
            request = max(request, self.read_back(stage, *late))
        if request != SAVE or progress.step == until:  # a timed checkpoint must not add a row to the log
            self.monitor.end_row()
        return request

    def idle_seconds(self, coming: Future[Any]) -> float:
        """Waits for a batch. Only the time after the devices have run out of steps counts."""
        running: Any = self.progress.state.step
        while not (coming.done() or running.is_ready()):
            wait([coming], 0.0002)
        start = time.perf_counter()
        while not wait([coming], POLL_SECONDS).done:
            if self.stops.alone:  # others would be waiting for this process in the step
                self.stops.check()
        return time.perf_counter() - start

    def controls(self, stage: PlannedStage) -> Iterator[tuple[float, Controls]]:
        """Each step's learning rate and controls, from the next step on."""
        config, progress = self.job.config, self.progress
        by_clock = jax.process_index() == 0 and not config.checkpoint_every
        while True:
            rates = progress.rates()
            choices = [stage.step.controls(config.seed, rates, request) for request in (NOTHING, SAVE, STOP)]
            for rate in rates[progress.step % RATES :].tolist():
                overdue = by_clock and time.monotonic() > self.save_at
                yield rate, choices[STOP if self.stops.number else SAVE if overdue else NOTHING]

    def read_back(self, stage: PlannedStage, step: int, tally: Tally, times: Window, rate: float) -> int:
        """Logs the steps up to `step`, and returns the most urgent request that any process made in them."""
        tally, progress = jax.tree.map(np.asarray, tally), self.progress
        if tally.diverged:
            advice = "Its checkpoints are kept. Choose another --out, and lower" if progress.saved else "Lower"
            loss = f"{tally.diverged_loss:.4g} at step {tally.diverged}"
            raise Diverged(f"The loss is {loss}: the run has diverged. {advice} --learning-rate.")
        started, self.clock = self.clock, time.perf_counter()
        seen = Window(
            times.steps, float(tally.loss), float(tally.error), self.clock - started, times.waited, tally.alive
        )
        progress.seconds += seen.seconds
        latest = {"seconds": progress.seconds} | ({} if stage.schedule is None else {"learning_rate": rate})
        self.monitor.observe(step, progress.stage, seen, **latest)
        return int(tally.request)

    def between_steps(self, stage: PlannedStage, save: bool = False) -> None:
        progress, step, split = self.progress, self.progress.step, self.validator.watched
        if step == 0:
            return
        plateau, evaluate, checkpoint = (due == step for due in self.due(stage, step - 1))
        if evaluate and split and step > max(progress.evaluated, stage.steps.start):
            with self.stops.saving_first():
                scores = self.scores[step] = self.validator(progress.weights, split)
            self.monitor.write(
                step, {"split": split, "top1": scores.top1, "top5": scores.top5, "eval_loss": scores.loss}
            )
            note(f"step {step:,}: {split} {scores}")
            progress.evaluated = step
            if split == "val":  # test images are only ever reported on
                progress.plateau = progress.plateau.after(scores.loss, stage.schedule) if plateau else progress.plateau
                progress.consider(scores, last=step == self.job.steps)
        if save or checkpoint:
            self.save()

    def save(self) -> None:
        """An accelerator trains on while it is written. On a CPU its copies would come on top of a step's scratch."""
        release_free_memory()
        self.progress.save(self.monitor.log)
        if not runs_ahead():
            self.progress.checkpoints.wait()
            release_free_memory()
        self.save_at = time.monotonic() + CHECKPOINT_SECONDS

    def score(self, weights: Weights, step: int, split: str) -> Scores:
        """The scores of the weights that the run had at `step`, unless they are known already."""
        known = self.scores.get(step) if split == self.validator.watched else None
        return known or self.validator(weights, split)
