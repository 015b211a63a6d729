"""Parquet files: Hugging Face's shards with the pictures inside, and tables about pictures elsewhere."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from alexnet_jax.config import Input
from alexnet_jax.data.images import is_picture
from alexnet_jax.data.sources.listing import File, some
from alexnet_jax.data.sources.tables import Table, from_records
from alexnet_jax.errors import UserError

BATCH = 32  # pictures in memory at once


def is_parquet(file: File) -> bool:
    return not file.picture and file.name.lower().endswith(".parquet")


@contextmanager
def _explained(file: File) -> Iterator[None]:
    import pyarrow as pa  # late: most sources have no need of it

    try:
        yield
    except MemoryError:
        raise
    # A failing disk is a UserError already, so this OSError is Arrow's.
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        reason = " ".join(str(error).split()).rstrip(".")[:100]
        advice = "Fetch it again" if isinstance(file.content, str) else "Unpack its archive, or fetch it again"
        raise UserError(f"Cannot read {file.name} as Parquet ({reason}). {advice}.") from error


def _opened(file: File) -> Any:
    from pyarrow import parquet

    # With a buffer, a column is read page by page. A row group may be gigabytes.
    return parquet.ParquetFile(file.open(), buffer_size=2**20, pre_buffer=False)


def row_count(file: File) -> int:
    with _explained(file):
        return _opened(file).metadata.num_rows


def picture_columns(file: File) -> list[str]:
    """The columns that hold encoded pictures, as bytes or as Hugging Face's {bytes, path}."""
    with _explained(file):
        opened = _opened(file)
        paths = _leaves(opened, binary=True)
        first = next(opened.iter_batches(BATCH, columns=paths, use_threads=False), None) if paths else None
        contents = {path: next(filter(None, _contents(first, path)), b"") for path in paths} if first else {}
    return [path for path, content in contents.items() if is_picture("", partial(io.BytesIO, content))]


def _leaves(opened: Any, binary: bool) -> list[str]:
    """The dotted paths of the columns that hold bytes, or of the rest."""
    leaves = [opened.schema.column(i) for i in range(len(opened.schema))]
    is_binary = {c.path: c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE" for c in leaves}
    lists = {c.path for c in leaves if c.max_repetition_level}
    vectors = {c.path for c in leaves if c.path in lists and c.physical_type in ("FLOAT", "DOUBLE")}
    return [path for path in is_binary if is_binary[path] == binary and path not in (lists if binary else vectors)]


def _contents(batch: Any, path: str) -> list[bytes | None]:
    import pyarrow as pa

    table = pa.table(batch)
    for _ in range(path.count(".")):
        table = table.flatten()
    return table.column(path).to_pylist()


def read_table(file: File) -> Table:
    return replace(from_records(file.name, enumerate(records(file), 1)), class_columns=class_names(file))


def records(file: File) -> Iterator[dict[str, Any]]:
    """Each row without its bytes. Class numbers become their names, where Hugging Face recorded those."""
    names = {column: dict(enumerate(classes)) for column, classes in class_names(file).items()}
    with _explained(file):
        opened = _opened(file)
        for batch in opened.iter_batches(1024, columns=_leaves(opened, binary=False), use_threads=False):
            for record in batch.to_pylist():
                numbered = (column for column in names if isinstance(record.get(column), int))
                yield record | {column: names[column].get(record[column], record[column]) for column in numbered}


def class_names(file: File) -> dict[str, list[str]]:
    """The names of each ClassLabel column. Two classes of one name stay two."""
    with _explained(file):
        metadata = _opened(file).schema_arrow.metadata
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        columns = {column: list(map(str, kind["names"])) for column, kind in features.items() if "names" in kind}
    except (TypeError, LookupError, ValueError, AttributeError):  # it was written by something else
        return {}
    for names in columns.values():
        counts = Counter(names)
        names[:] = [name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)]
    return columns


def choose_pictures(file: File, input: Input) -> str:
    """The path of the one column whose pictures are meant."""
    paths = {path.removesuffix(".bytes"): path for path in picture_columns(file)}
    wanted = input.file_column or next((name for name in ("image", "img") if name in paths), None)
    if wanted in paths or (wanted is None and len(paths) == 1):
        return paths[wanted or min(paths)]
    raise UserError(f"The pictures of {file.name} are in its columns {some(paths)}. Choose with --input.file-column.")


class Cursor:
    """Reads the pictures of any number of shards, and holds one batch of them. It is quickest in order."""

    def __init__(self) -> None:
        self.file: File | None = None
        self.batches: Iterator[Any] = iter(())
        self.contents: list[bytes | None] = []
        self.start = self.end = 0  # the first row of the batch, and the end of its row group

    def read(self, file: File, path: str, row: int) -> bytes:
        with _explained(file):
            if file is not self.file or not self.start <= row < self.end:
                self._go_to_group(file, path, row)
            self.file = None  # until this read has gone well
            while row >= self.start + len(self.contents):
                self.start += len(self.contents)
                if (batch := next(self.batches, None)) is None:
                    raise ValueError("it has fewer pictures than rows")
                self.contents = _contents(batch, path)
            self.file = file
            return self.contents[row - self.start] or b""

    def _go_to_group(self, file: File, path: str, row: int) -> None:
        if file is not self.file:
            self.file, self.opened = None, _opened(file)
        self.contents, self.end, metadata = [], 0, self.opened.metadata
        for group in range(metadata.num_row_groups):
            self.start, self.end = self.end, self.end + metadata.row_group(group).num_rows
            if row < self.end:
                break
        self.batches = self.opened.iter_batches(BATCH, row_groups=[group], columns=[path], use_threads=False)
