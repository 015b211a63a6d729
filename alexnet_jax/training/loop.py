"""The host loop: steps, and between them evaluations and checkpoints. Every process runs the same one."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import jax
import numpy as np

from alexnet_jax.allocator import scratch_kept
from alexnet_jax.console import console, note
from alexnet_jax.errors import UserError
from alexnet_jax.inference.scores import Scores
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import runs_ahead
from alexnet_jax.parallel.cluster import everyones
from alexnet_jax.store.checkpoints import Checkpoints
from alexnet_jax.store.folder import checkpoint_steps
from alexnet_jax.store.metrics import MetricsLog
from alexnet_jax.training.feed import Batches, feed, stop_flag
from alexnet_jax.training.health import Health, Window
from alexnet_jax.training.job import Job, Phase
from alexnet_jax.training.schedules import Plateau, rate_factor
from alexnet_jax.training.signals import Stopped
from alexnet_jax.training.start import first_weights
from alexnet_jax.training.step import Controls, Metrics, State
from alexnet_jax.training.validation import Validator

DIVERGED = 100  # times the loss of guessing. Adam's steps are bounded, so its loss can explode and stay finite


@dataclass
class Progress:
    """What a checkpoint holds besides arrays. The loader has no state."""

    step: int = 0
    stage: int = 0
    rows: int = 0  # of metrics.jsonl
    seconds: float = 0.0  # spent in steps
    evaluated: int = 0  # the last step that was
    best_step: int | None = None
    best_top1: float = 0.0
    plateau: Plateau = field(default_factory=Plateau)


class Loop:
    def __init__(self, job: Job, checkpoints: Checkpoints) -> None:
        self.job, self.config, self.checkpoints, self.phases = job, job.config, checkpoints, job.phases()
        self.validator, self.health = Validator(job, self.check_stop), Health(job.record.network, job.batch)
        self.signal = 0  # that this process has received
        self.tracing = job.config.profile
        self.scores: dict[tuple[int, str], Scores] = {}  # by step and split
        self.window = Window()  # since the last row
        self.log: MetricsLog | None = None  # only the first process writes
        self.wait_for_scratch: Callable[[], None] = lambda: None
        self.show: Callable[..., None] = lambda *_: None
        if checkpoint_steps(job.folder):
            self.progress, self.state = checkpoints.newest(self.restore)
            checkpoints.best = [self.progress.best_step]
            note(f"Resuming at step {self.progress.step:,}.")
        else:
            self.progress = Progress()
            self.begin(0, first_weights(job.config, job.model, job.source, job.record.classes))
        self.saved = self.progress.step

    def restore(self, step: int) -> tuple[Progress, State]:
        saved = self.checkpoints.progress(step)
        progress = Progress(**{name: saved[name] for name in vars(Progress())})
        progress.plateau = Plateau(**saved["plateau"])
        shapes = self.phases[saved["stage"]].step.state_shapes._asdict()
        return progress, State(**{name: self.checkpoints.restore(step, name, x) for name, x in shapes.items()})

    def begin(self, stage: int, weights: Weights) -> None:
        self.state = self.phases[stage].step.started(weights)
        self.progress.stage, self.progress.plateau, self.health.window = stage, Plateau(), Window()

    def run(self) -> None:
        """To the end or to --stop-at. A signal raises Stopped, after saving."""
        last = min(self.job.steps, self.config.stop_at or self.job.steps)
        try:
            while True:
                self.run_phase(self.phases[self.progress.stage], last)
                if self.progress.step >= last:
                    break
                self.begin(self.progress.stage + 1, self.state.weights)
        except Stopped:
            self.save()
            raise
        self.save()

    def run_phase(self, phase: Phase, last: int) -> None:
        progress, end = self.progress, min(phase.end, last)
        self.between_steps(phase)  # a signal may have cut this step's evaluation short
        if progress.step >= end:
            return
        with ExitStack() as stack:
            batches = feed(self.job, phase, self.state.weights, progress.step, self.check_stop)
            stack.enter_context(closing(batches))
            step = phase.step.lower(self.job.batch).compile()
            sizes: Any = step.memory_analysis()
            self.wait_for_scratch = stack.enter_context(
                scratch_kept(sizes.temp_size_in_bytes, sizes.output_size_in_bytes)
            )
            while progress.step < end:
                until = next(n for n in range(progress.step + 1, end + 1) if n == end or any(self.due(phase, n)))
                if self.tracing:
                    self.advance(phase, step, batches, min(until - 1, progress.step + 2))  # to warm up
                    trace = jax.profiler.trace(self.job.folder, create_perfetto_trace=True)
                    with trace if self.log else nullcontext():
                        self.advance(phase, step, batches, min(until, progress.step + 3))
                    self.tracing = False
                else:
                    self.advance(phase, step, batches, until)
                self.check_stop()
                self.between_steps(phase)

    def due(self, phase: Phase, step: int) -> tuple[bool, bool, bool]:
        """Whether this step is followed by a look for a plateau, by an evaluation, and by a checkpoint."""
        epoch, config = self.job.epoch_steps, self.config
        # Whole epochs, but not so few steps that saving is most of the work. Steps on cached features are tiny.
        usual = self.job.steps if phase.step.cached else epoch * math.ceil(100 / epoch)

        def at(chosen: int | None, default: int) -> bool:
            """An epoch's steps are rounded, so the last multiple of a default may fall just short of the end."""
            periodic = step % chosen == 0 if chosen else step % default == 0 and phase.end - step > default // 10
            return periodic or step == phase.end

        plateau = phase.schedule.kind == "plateau" and (step - phase.start) % epoch == 0
        return plateau, plateau or at(config.eval_every, usual), at(config.checkpoint_every, min(usual, 2000))

    def advance(self, phase: Phase, step: Callable[..., tuple[State, Metrics]], batches: Batches, until: int) -> None:
        """Steps up to `until`, or until a process has had a signal. They learn of it through the step, all at once."""
        progress, flags = self.progress, [stop_flag(self.job.model, value) for value in (False, True)]
        running: deque[tuple[int, Metrics, float, float]] = deque()
        self.clock = time.perf_counter()
        while progress.step < until:
            start = time.perf_counter()
            inputs, labels = next(batches)
            waited = 0.0 if phase.step.cached else time.perf_counter() - start  # features are on the device
            done, length = progress.step - phase.start, phase.end - phase.start
            rate = phase.peak_rate * rate_factor(phase.schedule, done, length, progress.plateau.cuts)
            controls = Controls(np.uint32(self.config.seed), np.int32(progress.step), np.float32(rate))
            self.state, metrics = step(self.state, inputs, labels, controls, flags[bool(self.signal)])
            progress.step += 1
            running.append((progress.step, metrics, rate, waited))
            if len(running) > runs_ahead() and self.observe(*running.popleft(), until):
                break
            self.wait_for_scratch()
        for late in running:
            self.observe(*late, progress.step)

    def observe(self, step: int, metrics: Metrics, rate: float, waited: float, until: int) -> bool:
        """Take note of a step, and say whether to stop. The last before a pause always gets a row."""
        loss, error, alive, stop = jax.device_get(metrics)
        if not loss < DIVERGED * math.log(self.job.record.network.classes):
            advice = "Its checkpoints are kept. Choose another --out, and lower" if self.saved else "Lower"
            raise UserError(f"The loss is {loss:.4g} at step {step}: the run has diverged. {advice} --learning-rate.")
        now = time.perf_counter()
        latest, self.clock = Window(1, float(loss), float(error), now - self.clock, waited, alive), now
        self.progress.seconds += latest.seconds
        self.window += latest
        if self.job.data:
            self.health.observe(step, latest)
        window, speed = self.window, self.job.batch * self.window.steps / self.window.seconds
        status = f"loss {window.loss / window.steps:.4f}, {speed:,.0f} images/s, input wait {window.input_wait:.0%}"
        self.show(1, f"step {step:,}/{self.job.steps:,}: {status}")
        if stop or step == until or step % self.config.log_every == 0:
            row = {"loss": window.loss / window.steps, "error": window.error / window.steps, "dead": window.dead}
            row |= {"images_per_second": speed, "input_wait": window.input_wait, "seconds": self.progress.seconds}
            self.write(step, row | {"learning_rate": rate})
            if not console.is_terminal:
                left = (self.job.steps - step) * self.job.batch / speed
                note(f"step {step:,}/{self.job.steps:,}: {status}, {timedelta(seconds=round(left))} left")
            self.window = Window()
        return bool(stop)

    def between_steps(self, phase: Phase) -> None:
        progress, split = self.progress, self.validator.watched
        plateau, evaluate, save = self.due(phase, progress.step)
        if evaluate and split and progress.evaluated < progress.step > phase.start:
            scores = self.score(split)
            self.write(
                progress.step, {"split": split, "top1": scores.top1, "top5": scores.top5, "eval_loss": scores.loss}
            )
            note(f"step {progress.step:,}: {split} {scores}")
            progress.evaluated = progress.step
            if split == "val" and plateau:  # test images are only ever reported on
                progress.plateau = progress.plateau.after(scores.loss, phase.schedule)
            if split == "val" and scores.top1 >= progress.best_top1:
                progress.best_step, progress.best_top1, save = progress.step, scores.top1, True
        if save:
            self.save()

    def score(self, split: str) -> Scores:
        """Of the weights as they are now, computed once."""
        if (key := (self.progress.step, split)) not in self.scores:
            self.scores[key] = self.validator(self.state.average or self.state.weights, split)
        return self.scores[key]

    def write(self, step: int, row: dict[str, Any]) -> None:
        if self.log:
            self.log.write({"step": step, "epoch": step * self.job.batch / self.job.record.examples} | row)

    def save(self) -> None:
        if self.progress.step == self.saved:
            return
        if self.log:
            self.log.sync()
            self.progress.rows = self.log.rows
        self.checkpoints.save(self.progress.step, self.state._asdict(), asdict(self.progress))
        self.saved = self.progress.step

    def check_stop(self) -> None:
        if number := max(everyones(self.signal)):
            raise Stopped(number)
