"""The config's schedules, as optax's. Each gives the learning rate as a share of its peak."""

import math
from dataclasses import dataclass

import optax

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


def make_schedule(config: Schedule, steps: int, plateau_cuts: int = 0) -> optax.Schedule:
    """For a stage of `steps`. Warm-up gives (step + 1) / its length, so that the first update is not empty."""
    warmup = round(config.warmup * steps)
    rest = max(steps - warmup, 1)
    match config.kind:
        case "constant" | "plateau":
            decay = optax.constant_schedule(config.factor**plateau_cuts)
        case "cosine":
            decay = optax.cosine_decay_schedule(1.0, rest)
        case "linear":
            decay = optax.linear_schedule(1.0, 0.0, rest)
        case "steps":
            cuts = [max(round(share * steps) - warmup, 0) for share in config.milestones]
            decay = optax.piecewise_constant_schedule(1.0, {at: math.pow(config.factor, cuts.count(at)) for at in cuts})
    if warmup < 2:
        return optax.join_schedules([optax.constant_schedule(1.0), decay], [warmup])
    return optax.join_schedules([optax.linear_schedule(1 / warmup, 1.0, warmup - 1), decay], [warmup])
