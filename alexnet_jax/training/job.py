"""A job: a run's record, with its data open and its network on today's devices."""

from dataclasses import dataclass
from pathlib import Path

from alexnet_jax.config import Config
from alexnet_jax.data.contents import Dataset
from alexnet_jax.model.trained import Trained
from alexnet_jax.parallel.planner import Plan
from alexnet_jax.parallel.sharded import Sharded
from alexnet_jax.store.folder import Record


@dataclass(frozen=True)
class Job:
    record: Record
    folder: Path
    data: Dataset | None  # None for `synthetic`
    source: Trained | None  # --init, unless the run is resuming
    plan: Plan
    sharded: Sharded

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def batch(self) -> int:
        assert self.config.batch_size
        return self.config.batch_size

    @property
    def steps(self) -> int:
        return self.record.resolved.stage_ends[-1]

    @property
    def precision(self) -> str:
        assert self.record.resolved.precision
        return self.record.resolved.precision

    @property
    def epoch_steps(self) -> int:
        return max(1, round(self.record.examples / self.batch))
