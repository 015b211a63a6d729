"""What a run folder says about its run, finished or not."""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from alexnet_jax.config import Config
from alexnet_jax.inference.results import read_results
from alexnet_jax.store.folder import Record, read_record
from alexnet_jax.store.metrics import read_metrics


class StageTiming(NamedTuple):
    steps: int
    seconds: float
    speed: float  # the median, in images a second


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str  # of the folder
    parents: str  # as much of the path before it as tells the runs apart, which is private
    record: Record
    log: list[dict[str, Any]]  # each training row has its "stage"
    results: dict[str, Any]  # empty until the run finishes

    def logged(self, key: str) -> list[Any]:
        return [row[key] for row in self.log if key in row]

    def last(self, key: str) -> Any:
        return (self.logged(key) or [0])[-1]

    @property
    def stages(self) -> list[StageTiming]:
        """The stages that have begun. One on cached features may be a hundred times as fast as the next."""
        timings, before = [], {"step": 0, "seconds": 0}
        for _, stage in itertools.groupby((r for r in self.log if "images_per_second" in r), lambda r: r["stage"]):
            rows = list(stage)
            steps, seconds = (rows[-1][key] - before[key] for key in ("step", "seconds"))
            timings.append(StageTiming(steps, seconds, statistics.median(row["images_per_second"] for row in rows)))
            before = rows[-1]
        return timings

    @property
    def speed(self) -> float:
        """Of the latest stage."""
        return stages[-1].speed if (stages := self.stages) else 0

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """By split: those of the finished model, or else the latest evaluation."""
        latest = {row["split"]: row for row in self.log if "top1" in row}
        return self.results.get("scores", latest)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    paths = [folder.resolve().parts[1:] for folder in folders]
    depth = next(n for n in itertools.count(1) if len({path[-n:] for path in paths}) == len(set(paths)))
    runs = []
    for folder, path in zip(folders, paths, strict=True):
        record = read_record(folder)
        log = _with_stages(read_metrics(folder), record.config)
        runs.append(
            Run(folder, path[-1], "".join(f"{part}/" for part in path[-depth:-1]), record, log, read_results(folder))
        )
    return runs


def _with_stages(log: list[dict[str, Any]], config: Config) -> list[dict[str, Any]]:
    """Rows of format 1 do not say which stage they are from."""
    shares = list(itertools.accumulate(stage.share for stage in config.stages))
    ends = [round((config.steps or 0) * share / shares[-1]) for share in shares[:-1]]
    return [row if "split" in row else {"stage": bisect.bisect_left(ends, row["step"])} | row for row in log]
