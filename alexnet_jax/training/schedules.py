"""The learning rate as a share of its peak, worked out on the host."""

import math
from dataclasses import dataclass

from alexnet_jax.config import Schedule


@dataclass(frozen=True)
class Plateau:
    """PyTorch's ReduceLROnPlateau: a cut comes once more than `patience` epochs have brought nothing better."""

    best: float | None = None
    flat_epochs: int = 0
    cuts: int = 0

    def after(self, loss: float, schedule: Schedule) -> "Plateau":
        if self.best is None or loss < self.best * (1 - 1e-4):
            return Plateau(loss, 0, self.cuts)
        if self.flat_epochs < schedule.patience or self.cuts == schedule.max_cuts:
            return Plateau(self.best, self.flat_epochs + 1, self.cuts)
        return Plateau(self.best, 0, self.cuts + 1)


def rate_factor(schedule: Schedule, step: int, steps: int, plateau_cuts: int = 0) -> float:
    """For the update that takes a stage of `steps` from `step` to `step + 1`."""
    warmup = round(schedule.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(steps - warmup, 1)
    match schedule.kind:
        case "constant":
            return 1.0
        case "cosine":
            return (1 + math.cos(math.pi * done)) / 2
        case "linear":
            return 1 - done
        case "steps":
            return schedule.factor ** sum(step >= round(share * steps) for share in schedule.milestones)
        case "plateau":
            return schedule.factor**plateau_cuts
