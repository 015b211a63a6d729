"""The pack format, and reading it.

A pack is a folder. `pack.json` is written last and describes the rest. Each split has three files:
NAME.records (the images end to end), NAME.index (a `ROW` for each) and NAME.names (their file names).
`origin.json` is written first and says what the pack is made from. `runs/` has a file for each run that needs it.
"""

import dataclasses
import json
import os
import re
import weakref
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import xxhash
from PIL import Image

from alexnet_jax.data.depth import Levels
from alexnet_jax.data.images import evaluation_view
from alexnet_jax.errors import UserError
from alexnet_jax.files import try_lock

FORMAT = 2
MANIFEST, ORIGIN, RUNS = "pack.json", "origin.json", "runs"
ROW_1 = np.dtype(
    [
        ("offset", "<u8"),
        ("length", "<u4"),  # 0: the file could not be read
        ("height", "<u4"),
        ("width", "<u4"),
        ("jpeg", "?"),  # or raw RGB
        ("whole", "?"),  # small enough to be stored at its own size
        ("checksum", "<u8"),  # of the record
        ("digest", "<u8"),  # of the user's file
        ("label", "<i4"),  # -1: the image has moved to another split, or out of all
        ("rank", "<u4"),  # rows are in the order of reading; this is the place by class and name
    ]
)
ROW = np.dtype(
    [
        *ROW_1.descr,
        ("sketch", "<u8"),  # the checksum of a `copies.sketch` that follows the record, or 0 if none does
        ("pixels", "<u8"),  # the checksum of the decoded picture, or 0 if it is unknown
        ("range", "<f4", 2),  # of the values in a file of more than 8 bits, or NaN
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


@dataclass(frozen=True)
class Origin:
    """What a pack is made from. Equal origins give equal packs."""

    source: str  # a real path, or the name of a built-in set
    stamp: str
    resize: int
    encoding: str  # of training images, or view if the pack is only for scoring
    settings: str  # whatever else was asked for
    levels: Levels | None = None
    absent: tuple[str, ...] = ()  # files that could not be opened: the pack is out of date once they can
    format: int = FORMAT

    @property
    def name(self) -> str:
        """Of the pack's folder."""
        return f"{stem(self.source, self.resize)}{checksum(self.to_json().encode()):016x}"

    def to_json(self) -> str:
        return json.dumps(vars(self), indent=1)


def as_levels(pair: Any) -> Levels | None:
    """From JSON, which has only lists."""
    return tuple(pair) if pair else None


def stem(source: str, resize: int) -> str:
    """How the names of a source's packs begin."""
    name = re.sub(r"\W+", "_", Path(source).name)[:40]
    return f"{name}-{resize}-"


def read_origin(folder: Path) -> Origin | None:
    """None unless this release made the folder, as a pack or as the draft of one, and it still has its name."""
    try:
        fields = json.loads((folder / ORIGIN).read_bytes())
        origin = Origin(**fields)
        origin = dataclasses.replace(origin, absent=tuple(origin.absent), levels=as_levels(origin.levels))
        drafted = is_draft(folder) and folder.name.startswith(f".{stem(origin.source, origin.resize)}")
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return origin if (drafted or folder.name == origin.name) and origin.format == FORMAT else None


def is_draft(folder: Path) -> bool:
    return folder.suffix == ".partial"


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


def verified(path: Path, expected: int) -> bytes:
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
        try_lock(self._records, shared=True)  # so that nobody cleans the pack away meanwhile

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, in this process or another, opens the file for itself."""
        vars(self).update(state)
        self.__post_init__()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """So that a split is a source for grain, to which a user can add maps of their own."""
        return {"image": self.stored(index), "label": self.labels[index]}

    @property
    def digests(self) -> np.ndarray:
        """uint64: the checksum of each image's file, which its copies share."""
        return self.rows["digest"]

    @property
    def pixel_digests(self) -> np.ndarray:
        """uint64: the checksum of each decoded picture, which it keeps when it is saved again without loss."""
        return np.where(self.rows["pixels"] > 0, self.rows["pixels"], self.digests)

    def subset(self, chosen: np.ndarray) -> "Split":
        """The images that a mask or an array of indices chooses."""
        return dataclasses.replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    @cached_property
    def _name_starts(self) -> np.ndarray:
        return np.append(0, np.flatnonzero(np.frombuffer(self.names, np.uint8) == 0) + 1)

    def name(self, index: int) -> str:
        """The file's name within the source."""
        start, end = self._name_starts[self.rows["rank"][index] :][:2]
        return _text(self.names[start : end - 1])

    def read(self, offset: int, length: int, expected: int) -> bytes:
        """Bytes of the records' file that have this checksum."""
        content = os.pread(self._records, length, offset)
        if checksum(content) != expected:
            raise DamagedPack(self.path)
        return content

    def stored(self, index: int) -> np.ndarray:
        """An image as it was packed: uint8 (height, width, 3). Every read is checked."""
        offset, length, height, width, jpeg, _, expected, *_ = self.rows.item(index)
        record = self.read(offset, length, expected)
        if jpeg:
            return simplejpeg.decode_jpeg(record, fastdct=True, fastupsample=True)
        return np.frombuffer(record, np.uint8).reshape(height, width, 3)

    def view(self, index: int) -> np.ndarray:
        pixels = self.stored(index)
        ready = pixels.shape[:2] == (self.resize, self.resize)
        return pixels if ready else evaluation_view(Image.fromarray(pixels), self.resize)


def open_split(folder: Path, manifest: Manifest, name: str, resize: int) -> Split:
    """One split of a pack, to be seen with its short side at `resize`."""
    seal = manifest["splits"][name]  # the size of its records, and the checksums of the rest
    records = folder / f"{name}.records"
    if not records.is_file() or records.stat().st_size != seal["bytes"]:
        raise DamagedPack(records)
    index = verified(folder / f"{name}.index", seal["index"])
    if manifest["format"] > 1 and len(index) % ROW.itemsize:
        raise DamagedPack(folder / f"{name}.index")
    rows = np.frombuffer(index, ROW) if manifest["format"] > 1 else _from_format_1(index)
    names = verified(folder / f"{name}.names", seal["names"])
    order = np.argsort(rows["rank"])
    order = order[rows["label"][order] >= 0]
    readable = rows["length"][order] > 0
    skipped = [] if readable.all() else [_text(n) for n in compress(names.split(b"\0"), ~readable)]
    rows = rows[order[readable]]
    if resize != manifest["resize"] and not rows["whole"].all():
        raise UserError(
            f"The pack {folder} holds images resized to {manifest['resize']} pixels, "
            f"and {resize} are needed. Give the original data."
        )
    return Split(records, rows, rows["label"].copy(), resize, names, skipped)


def _from_format_1(index: bytes) -> np.ndarray:
    old = np.frombuffer(index, ROW_1)
    rows = np.zeros(len(old), ROW)
    rows[list(ROW_1.names or ())], rows["range"] = old, np.nan
    return rows


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
