"""What recent steps looked like, and one warning for each way in which a run goes quietly wrong."""

import math
from dataclasses import dataclass, field

import numpy as np

from alexnet_jax.console import note
from alexnet_jax.model.layers import Network

CHECK_EVERY = 25  # steps


@dataclass
class Window:
    """Sums over consecutive steps."""

    steps: int = 0
    loss: float = 0.0
    error: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0  # of those seconds, with the device idle for want of a batch
    alive: dict[str, np.ndarray] = field(default_factory=dict)

    def __add__(self, other: "Window") -> "Window":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "alive"}
        return Window(**sums, alive={name: units | self.alive.get(name, False) for name, units in other.alive.items()})

    @property
    def input_wait(self) -> float:
        return min(1.0, self.waited / self.seconds)

    @property
    def dead(self) -> float:
        """The share of units that no gradient reached, as a mean over the hidden layers that train."""
        return float(np.mean([1 - units.mean() for units in self.alive.values()] or 0))


@dataclass
class Health:
    network: Network
    batch: int
    usual_loss: bool = True  # of a user's own, the level of chance is not known
    window: Window = field(default_factory=Window)
    warned: set[str] = field(default_factory=set)

    def observe(self, step: int, latest: Window) -> None:
        self.window += latest
        if self.window.steps < CHECK_EVERY:
            return
        window, self.window, classes = self.window, Window(), self.network.classes
        chance = math.log(classes)
        if self.network.loss == "logistic":
            chance -= (classes - 1) * math.log1p(-1 / classes)
        had_time = step >= 100 and step * self.batch >= 100 * classes
        if self.usual_loss and had_time and abs(window.loss / window.steps - chance) < 0.01 * chance:
            self.warn(
                "stuck",
                f"the loss is stuck at {chance:.2f}, which is chance (the log of the class count). "
                "Try --model.init he, --model.batch-norm True or another --learning-rate, and check the labels.",
            )
        if window.dead > 0.5 and window.loss / window.steps > 0.01 * chance:  # a perfect fit has no gradients either
            self.warn(
                "dead",
                f"{window.dead:.0%} of the ReLUs are dead. Try a lower --learning-rate or --schedule.warmup 0.05.",
            )
        if window.input_wait > 0.5:
            self.warn(
                "input",
                f"input is the limit: the run waits for it {window.input_wait:.0%} of the time. "
                "Try --input.place device, more --workers, --input.encoding raw, or a --pack-dir on a faster disk.",
            )

    def warn(self, kind: str, text: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            note(f"Warning: {text}")
