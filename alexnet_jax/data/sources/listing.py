"""What every source comes down to: files, each with a class name and a split."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alexnet_jax.data.images import is_picture
from alexnet_jax.data.tree import walk
from alexnet_jax.errors import UserError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class File(NamedTuple):
    name: str  # within the source, with forward slashes
    content: str | Callable[[], bytes | np.ndarray]  # a path, or a reader to be called from one thread
    size: int = 0
    picture: bool = True

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    def read(self) -> bytes:
        try:
            return Path(self.content).read_bytes() if isinstance(self.content, str) else bytes(self.content())
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from error


class Example(NamedTuple):
    file: File
    label: str


type Listing = dict[str, list[Example]]  # by split, each in the order that is quickest to read


@dataclass(frozen=True)
class Reading:
    """What a source was understood to mean."""

    splits: Listing
    labels_from: str  # such as "the folders' names"
    left_out: list[str] = field(default_factory=list)  # whole sentences


@dataclass(frozen=True)
class Source:
    name: str
    stamp: str  # changes with the files and the flags, and is much cheaper to find than the listing
    list: Callable[[], Reading]


def folder_files(folder: Path) -> list[File]:
    return [disk_file(entry.path, name) for name, entry in walk(folder)]


def disk_file(path: str, name: str) -> File:
    return File(name, path, picture=is_picture(name, partial(open, path, "rb")))


def words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name)


def split_among(names: list[str]) -> str | None:
    """The split that these names mention, if they mention just one."""
    splits = {SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def composed(text: str) -> str:
    """One spelling for an accented name, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", text)


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
