"""How far a run has come: all that a checkpoint holds. The input has no state."""

import math
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.console import note
from alexnet_jax.inference.intervals import effective_count
from alexnet_jax.inference.scores import Scores
from alexnet_jax.model.trained import Weights
from alexnet_jax.store.checkpoints import Checkpoints, Damaged
from alexnet_jax.store.folder import checkpoint_steps
from alexnet_jax.store.metrics import MetricsLog
from alexnet_jax.training.job import Job
from alexnet_jax.training.schedules import Plateau
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import PlannedStage, plan_stages
from alexnet_jax.training.start import first_weights
from alexnet_jax.training.step import RATES, State

COUNTERS = ("step", "stage", "rows", "seconds", "evaluated", "best_step", "best_top1")


class Progress:
    """The state and the counters of a run, from its newest sound checkpoint or else from the start."""

    state: State
    step = stage = 0
    rows = 0  # of metrics.jsonl
    seconds = 0.0  # spent in steps
    evaluated = 0  # the last step evaluated
    plateau = Plateau()
    best_step: int | None = None
    best_top1 = 0.0
    best: Weights | None = None  # a copy on the devices, so that a new best costs no checkpoint
    cross_validation: dict[str, Any] | None = None  # the first stage's scores, which need the run's first weights

    def __init__(self, job: Job, checkpoints: Checkpoints, stops: Stops) -> None:
        self.job, self.checkpoints, self.stops, self.stages = job, checkpoints, stops, plan_stages(job)
        if checkpoint_steps(job.folder):
            checkpoints.newest(self._restore)
            note(f"Resuming at step {self.step:,}.")
        else:
            self._begin(self.stages[0], first_weights(job, stops))
        self.saved = self.step
        self._rates = lru_cache(1)(lambda stage, first, cuts: self.stages[stage].rates(first + np.arange(RATES), cuts))

    @property
    def weights(self) -> Weights:
        """The weights that are scored: the moving average, if there is one."""
        return self.state.average or self.state.weights

    def rates(self) -> np.ndarray:
        """The table of learning rates that holds the next step's."""
        return self._rates(self.stage, self.step - self.step % RATES, self.plateau.cuts)

    def next_stage(self) -> None:
        stage = self.stages[self.stage + 1]
        if stage.span.start == stage.steps.start:
            self._begin(stage, self.state.weights)
        self.stage += 1

    def consider(self, scores: Scores, last: bool) -> None:
        """Keeps the present weights as the best, if their validation scores are.

        The run's last weights are kept unless they are a standard error behind: the best of many scores is partly luck.
        """
        equal = self.job.config.class_shares == "equal"
        top1, count = (scores.mean_class_recall, effective_count(scores)) if equal else (scores.top1, scores.count)
        margin = math.sqrt(top1 * (1 - top1) / count) if last else 0
        if top1 + margin >= self.best_top1:
            self.best_step, self.best_top1, self.best = self.step, top1, None  # freed before it is copied
            self.best = self.weights if last else _copy(self.weights)

    def save(self, log: MetricsLog | None) -> None:
        if self.step == self.saved:
            return
        if log:
            log.sync()
            self.rows = log.rows
        trees = {name: tree for name, tree in self.state._asdict().items() if name != "step"}
        counters = {name: getattr(self, name) for name in COUNTERS} | {"plateau": asdict(self.plateau)}
        counters["cross_validation"] = self.cross_validation
        self.checkpoints.save(self.step, trees | {"best": self.best if self.best_step != self.step else None}, counters)
        self.saved = self.step

    def _begin(self, stage: PlannedStage, weights: Weights) -> None:
        """The state is born sharded, and takes over the memory of `weights`."""
        shardings, step = self.job.sharded.shardings(stage.step.state_shapes), np.int32(self.step)
        begin = jax.jit(stage.step.begin, out_shardings=shardings, donate_argnums=0).trace(weights, step)
        self.state, self.plateau = self.stops.compiled(begin)(weights, step), Plateau()

    def _restore(self, step: int) -> None:
        saved: dict[str, Any] = self.checkpoints.counters(step)
        shapes = self.stages[saved["stage"]].step.state_shapes
        trees = {name: self.checkpoints.restore(step, name, getattr(shapes, name)) for name in shapes._fields[1:]}
        self.state = State(self.job.sharded.replicate(np.int32(step)), **trees)
        vars(self).update({name: saved[name] for name in COUNTERS}, plateau=Plateau(**saved["plateau"]))
        self.cross_validation = saved.get("cross_validation")  # format 1 has none
        try:
            self.best = self.checkpoints.best(step, shapes.weights) if self.best_step else None
        except Damaged as damage:
            note(f"{damage} It held the best weights so far; the run goes on without them.")
            self.best_step, self.best_top1 = None, 0.0


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
