"""What a run shows while it trains: rows of metrics, callbacks, the progress bar and warnings."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from alexnet_jax.console import console, note
from alexnet_jax.store.metrics import MetricsLog
from alexnet_jax.training.health import Health, Window
from alexnet_jax.training.job import Job
from alexnet_jax.training.signals import Stops


class Monitor:
    """`log` is None in all processes but the first. `show` advances the progress bar."""

    def __init__(self, job: Job, log: MetricsLog | None, show: Callable[..., None], stops: Stops) -> None:
        self.job, self.log, self.show, self.stops = job, log, show, stops
        self.health = Health(job.record.network, job.batch, usual_loss=job.config.loss is None)
        self.window = Window()  # since the last row
        self.step, self.stage = 0, 0
        self.latest: dict[str, float] = {}  # what a row reports of its last step alone

    def observe(self, step: int, stage: int, steps: Window, **latest: float) -> None:
        """Adds the steps that ended with `step` to the log's next row, the bar and the health checks."""
        if stage != self.stage:
            self.health.window = Window()
        self.step, self.stage, self.latest, self.window = step, stage, latest, self.window + steps
        if self.job.data:
            self.health.observe(step, steps)
        self.show(steps.steps, self.status())
        if step % self.job.config.log_every == 0:
            self.end_row()

    @property
    def speed(self) -> float:
        return self.job.batch * self.window.steps / self.window.seconds

    def status(self) -> str:
        """Stages differ in speed a hundredfold, so the time left is only that of the present one."""
        window, ends = self.window, self.job.record.resolved.stage_ends
        left = timedelta(seconds=round((ends[self.stage] - self.step) * window.seconds / window.steps))
        stage = f" in stage {self.stage + 1} of {len(ends)}" if len(ends) > 1 else ""
        return (
            f"step {self.step:,}/{self.job.steps:,}: loss {window.loss / window.steps:.4f}, "
            f"{self.speed:,.0f} images/s, input wait {window.input_wait:.0%}, {left} left{stage}"
        )

    def end_row(self) -> None:
        if not (window := self.window).steps:
            return
        row = {"loss": window.loss / window.steps, "error": window.error / window.steps, "dead": window.dead}
        row |= {"images_per_second": self.speed, "input_wait": window.input_wait, "stage": self.stage}
        status, self.window = self.status(), Window()
        self.write(self.step, row | self.latest)
        if not console.is_terminal and not self.stops.number:  # a stopping run saves before it prints
            note(status)

    def write(self, step: int, row: dict[str, Any]) -> None:
        if not self.log:
            return
        row = {"step": step, "epoch": step * self.job.batch / self.job.record.examples} | row
        self.log.write(row)
        for callback in () if self.stops.error else self.job.config.callbacks:
            try:
                callback(dict(row))
            except BaseException as error:
                self.stops.fail(error)
