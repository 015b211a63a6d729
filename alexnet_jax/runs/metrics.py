"""metrics.jsonl, and the same numbers for TensorBoard."""

import json
import os
from pathlib import Path
from typing import Any

from alexnet_jax.runs.folder import METRICS


def _whole_lines(path: Path) -> list[bytes]:
    """A killed run may have left half of one."""
    return [line for line in path.read_bytes().splitlines(True) if line.endswith(b"\n")] if path.exists() else []


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _whole_lines(folder / METRICS)]


class MetricsLog:
    def __init__(self, folder: Path, step: int, rows: int) -> None:
        """Opens the log cut back to a checkpoint, which was made at `step` with `rows` rows written."""
        from tensorboardX import SummaryWriter

        kept = _whole_lines(folder / METRICS)[:rows]
        self.rows = len(kept)
        self.file = (folder / METRICS).open("a")
        self.file.truncate(sum(map(len, kept)))
        self.board = SummaryWriter(str(folder.absolute()), purge_step=step + 1, filename_suffix=f".{os.getpid()}")

    def write(self, row: dict[str, Any]) -> None:
        print(json.dumps(row), file=self.file, flush=True)
        self.rows += 1
        for name, value in row.items():
            if isinstance(value, float):
                self.board.add_scalar(f"{row.get('split', 'train')}/{name}", value, row["step"])

    def sync(self) -> None:
        os.fsync(self.file.fileno())
        self.board.flush()

    def close(self) -> None:
        self.board.close()
        self.file.close()
