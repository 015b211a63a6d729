"""metrics.jsonl, and the same numbers for TensorBoard."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from alexnet_jax.errors import UserError
from alexnet_jax.store.folder import METRICS, Anchor, reading

FLUSH_SECONDS = 15  # for TensorBoard, whose flush waits for the disk


def _whole_lines(path: Path) -> list[bytes]:
    """A killed run may have left half of one."""
    return [line for line in path.read_bytes().splitlines(True) if line.endswith(b"\n")] if path.exists() else []


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    with reading(folder / METRICS):
        rows = [json.loads(line) for line in _whole_lines(folder / METRICS)]
        for row in rows:
            if "step" not in row or not all(isinstance(v, int | float) for k, v in row.items() if k != "split"):
                raise ValueError(f"a row reads {row}")
        return rows


class MetricsLog:
    def __init__(self, folder: Path, step: int, rows: int) -> None:
        """Opens the log cut back to a checkpoint, which was made at `step` with `rows` rows written."""
        # Not SummaryWriter: a full disk kills its thread, and its queue then blocks for ever.
        from tensorboardX.event_file_writer import EventsWriter

        kept = _whole_lines(folder / METRICS)[:rows]
        self.folder, self.rows, self.flushed = folder, len(kept), time.monotonic()
        self.anchor = Anchor(folder)
        with self._writing():
            self.file = (folder / METRICS).open("a")
            self.file.truncate(sum(map(len, kept)))
            self.board = EventsWriter(str(folder.absolute() / "events"), f".{os.getpid()}")
            self._show(step + 1, session_log={"status": "START"})  # TensorBoard drops what it had from there on

    def write(self, row: dict[str, Any]) -> None:
        self.anchor.check()
        split = row.get("split", "train")
        values = [{"tag": f"{split}/{name}", "simple_value": x} for name, x in row.items() if isinstance(x, float)]
        with self._writing():
            print(json.dumps(row), file=self.file, flush=True)
            self._show(row["step"], summary={"value": values})
        self.rows += 1

    def sync(self) -> None:
        with self._writing():
            os.fsync(self.file.fileno())
            self.board.flush()

    def close(self) -> None:
        with self._writing(), closing(self.board):
            self.file.close()

    def _show(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self.board.write_event(Event(wall_time=time.time(), step=step, **content))
        if time.monotonic() > self.flushed + FLUSH_SECONDS:
            self.board.flush()
            self.flushed = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Could not write the log in {self.folder} ({error.strerror}). The checkpoints are untouched: "
                "make room on the disk, and the same command resumes."
            ) from error
