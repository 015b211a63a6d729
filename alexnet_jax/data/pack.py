"""The pack format, and reading it.

A pack is a folder. `pack.json` is written last and describes the rest. Each split has three files:
NAME.records (the images end to end), NAME.index (a `ROW` for each) and NAME.names (their file names).
"""

import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import xxhash
from PIL import Image

from alexnet_jax.data.images import evaluation_view
from alexnet_jax.errors import UserError

FORMAT = 1
MANIFEST = "pack.json"
ROW = np.dtype(
    [
        ("offset", "<u8"),
        ("length", "<u4"),  # 0: the file could not be read
        ("height", "<u4"),
        ("width", "<u4"),
        ("jpeg", "?"),  # or raw RGB
        ("whole", "?"),  # small enough to be stored at its own size
        ("checksum", "<u8"),  # of the record
        ("digest", "<u8"),  # of the user's file
        ("label", "<i4"),
        ("rank", "<u4"),  # rows are in the order of reading; this is the place by class and name
    ]
)

type Manifest = dict[str, Any]

checksum = xxhash.xxh3_64_intdigest


class DamagedPack(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"The pack {path.parent} is damaged, in {path.name}. "
            "Delete that folder, and give the original data to pack it again."
        )


def sealed(manifest: Manifest) -> Manifest:
    """The manifest with a checksum of its other fields."""
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    return fields | {"checksum": checksum(json.dumps(fields, sort_keys=True).encode())}


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedPack(folder / MANIFEST) from error
    if newer:
        raise UserError(
            f"The pack {folder} has format {manifest['format']}, and this version reads up to {FORMAT}. "
            "Upgrade alexnet-jax, or give the original data."
        )
    if manifest != sealed(manifest):
        raise DamagedPack(folder / MANIFEST)
    return manifest


def _verified(path: Path, expected: int) -> bytes:
    if not path.is_file() or checksum(content := path.read_bytes()) != expected:
        raise DamagedPack(path)
    return content


@dataclass(eq=False)
class Split:
    """The readable images of one split, by class and then by name. Any number of threads may read it."""

    path: Path  # of the records
    rows: np.ndarray
    labels: np.ndarray
    resize: int
    names: bytes  # NUL after each, by rank: one string for each of a million names would take far more room
    skipped: list[str]

    def __post_init__(self) -> None:
        self._records = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._records)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _name_starts(self) -> np.ndarray:
        return np.append(0, np.flatnonzero(np.frombuffer(self.names, np.uint8) == 0) + 1)

    def name(self, index: int) -> str:
        """The file's name within the source."""
        start, end = self._name_starts[self.rows["rank"][index] :][:2]
        return _text(self.names[start : end - 1])

    def stored(self, index: int) -> np.ndarray:
        """An image as it was packed: uint8 (height, width, 3). Every read is checked."""
        offset, length, height, width, jpeg, _, expected, *_ = self.rows.item(index)
        record = os.pread(self._records, length, offset)
        if checksum(record) != expected:
            raise DamagedPack(self.path)
        if jpeg:
            return simplejpeg.decode_jpeg(record, fastdct=True, fastupsample=True)
        return np.frombuffer(record, np.uint8).reshape(height, width, 3)

    def view(self, index: int) -> np.ndarray:
        pixels = self.stored(index)
        ready = pixels.shape[:2] == (self.resize, self.resize)
        return pixels if ready else evaluation_view(Image.fromarray(pixels), self.resize)

    def views(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """uint8 (n, resize, resize, 3): the `evaluation_view` of each image."""
        views = np.empty((len(indices), self.resize, self.resize, 3), np.uint8)
        for view, index in zip(views, indices, strict=True):
            view[...] = self.view(index)
        return views


def open_split(folder: Path, name: str, seal: dict[str, int], resize: int) -> Split:
    """`seal` is the split's entry in the manifest: the size of its records and the checksums of the rest."""
    records = folder / f"{name}.records"
    if not records.is_file() or records.stat().st_size != seal["bytes"]:
        raise DamagedPack(records)
    rows = np.frombuffer(_verified(folder / f"{name}.index", seal["index"]), ROW)
    names = _verified(folder / f"{name}.names", seal["names"])
    order = np.argsort(rows["rank"])
    readable = rows["length"][order] > 0
    skipped = [] if readable.all() else [_text(n) for n in compress(names.split(b"\0"), ~readable)]
    rows = rows[order[readable]]
    return Split(records, rows, rows["label"].copy(), resize, names, skipped)


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
