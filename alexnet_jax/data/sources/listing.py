"""What every source comes down to: files, each with a class name and a split."""

import io
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from alexnet_jax.config import Input, flag
from alexnet_jax.data.images import is_picture
from alexnet_jax.data.tree import walk
from alexnet_jax.errors import UserError

COLUMN_FIELDS = ("file_column", "label_column", "split_column")
CHOICE_FIELDS = (*COLUMN_FIELDS, "class_depth")  # the fields of `Input` that say how to read a source


class Unclear(UserError):
    """Some of the evidence has no reading, or several. The rest may still settle the matter."""


class File(NamedTuple):
    name: str  # within the source, with forward slashes
    content: str | Callable[[], bytes | np.ndarray]  # a path, or a reader to be called from one thread
    size: int = 0  # known only inside an archive
    picture: bool = True

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def stem(self) -> str:
        return without_suffix(self.base)

    def read(self) -> bytes:
        with _disk(self.name):
            return Path(self.content).read_bytes() if isinstance(self.content, str) else bytes(self.content())

    def open(self) -> IO[bytes]:
        """A stream whose failures are UserErrors, so that no parser can take them for damaged content."""
        if isinstance(self.content, str):
            return io.BufferedReader(_Reopened(self.content, self.name))
        return io.BytesIO(self.read())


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


@contextmanager
def _disk(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}. Check its disk and its permissions.") from error


class _Reopened(io.RawIOBase):
    """A file that is open only during each read: a source may have more shards than a process has descriptors."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name, self.position = Path(path), name, 0
        with _disk(name):
            self.status = self.path.stat()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.status.st_size)[whence]) < 0:
            raise OSError("it is too short")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        with _disk(self.name), self.path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_mtime_ns != self.status.st_mtime_ns:
                raise UserError(f"{self.name} changed while it was being read. Try again once it is complete.")
            file.seek(min(self.position, self.status.st_size))
            count = file.readinto(buffer)
        self.position += count
        return count


def folder_files(folder: Path) -> list[File]:
    return [disk_file(entry.path, name) for name, entry in walk(folder)]


def disk_file(path: str, name: str) -> File:
    return File(name, path, picture=is_picture(name, partial(open, path, "rb")))


def refuse_choices(input: Input, reason: str, fields: Iterable[str] = CHOICE_FIELDS) -> None:
    """Refuse those of these flags that are set, since they would have nothing to act on."""
    for name in fields:
        if getattr(input, name) is not None:
            raise UserError(f"{flag('input.' + name)} has nothing to act on: {reason}. Leave it out.")


def left_out(names: Iterable[str], reason: str) -> list[str]:
    """The sentence for `Reading.left_out` about these pictures, if there are any."""
    names = list(names)
    pictures = "1 picture" if len(names) == 1 else f"{len(names):,} pictures"
    return [f"Left out {pictures} {reason}: {some(names, 3)}."] if names else []


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def composed(text: str) -> str:
    """One spelling for an accented name, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", text)


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
