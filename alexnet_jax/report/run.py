"""What a run folder says about its run, finished or not."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alexnet_jax.data.dataset import Dataset, open_dataset
from alexnet_jax.errors import UserError
from alexnet_jax.inference.results import read_results
from alexnet_jax.store.folder import Record, read_record
from alexnet_jax.store.metrics import read_metrics


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    record: Record
    log: list[dict[str, Any]]
    results: dict[str, Any]  # empty until the run finishes

    def logged(self, key: str) -> list[Any]:
        return [row[key] for row in self.log if key in row]

    def last(self, key: str) -> Any:
        return (self.logged(key) or [0])[-1]

    @property
    def speed(self) -> float:
        return statistics.median(self.logged("images_per_second") or [0])

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """By split: those of the finished model, or else the latest evaluation."""
        latest = {row["split"]: row for row in self.log if "top1" in row}
        return self.results.get("scores", latest)

    def open_data(self, data: str | None) -> Dataset:
        """The run's own splits, from `data` or from where they were."""
        config = self.record.config
        data = data or str(config.data)
        pack_dir = config.pack_dir if Path(config.pack_dir or "").expanduser().is_dir() else None
        dataset = open_dataset(data, config.input, resize=self.record.preprocessing.resize, pack_dir=pack_dir)
        if dataset.fingerprint != self.record.fingerprint:
            raise UserError(f"{self.folder} was trained on other images than {data} holds. Give its own as --data.")
        return dataset


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    return [
        Run(folder, str(path.relative_to(root)), read_record(folder), read_metrics(folder), read_results(folder))
        for folder, path in zip(folders, paths, strict=True)
    ]
