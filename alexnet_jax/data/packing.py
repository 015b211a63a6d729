"""Writing a pack's splits: on every core, in bounded memory, and onward from wherever a build stopped."""

import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg

from alexnet_jax.console import progress
from alexnet_jax.data.cores import cores
from alexnet_jax.data.images import fit, read_image
from alexnet_jax.data.pack import ROW, checksum
from alexnet_jax.data.sources.listing import Example, File
from alexnet_jax.errors import UserError

JPEG_QUALITY = 90
MAX_ASPECT = 4  # a training image keeps its shape up to this, and a longer one loses its ends
SMALL = 96 * 96  # pixels: up to here raw costs little, and JPEG's blocks would be a good part of the picture
CHUNK_FILES, CHUNK_BYTES = 32, 2**23  # a thread's task


class Record(NamedTuple):
    content: bytes = b""
    height: int = 0
    width: int = 0
    jpeg: bool = False
    whole: bool = True
    digest: int = 0


@dataclass(frozen=True)
class Encoder:
    resize: int
    encoding: str  # auto, jpeg or raw for training images; view for those that are scored

    @property
    def aspect(self) -> int:
        return 1 if self.encoding == "view" else MAX_ASPECT

    def __call__(self, content: str | bytes | np.ndarray) -> Record:
        """The record of a picture, which is empty if the picture cannot be read."""
        lossy = self.encoding in ("auto", "jpeg")
        try:
            original = Path(content).read_bytes() if isinstance(content, str) else content
            image = read_image(original, draft=max(self.resize + 1, 256) if lossy else 0)
        except (OSError, UserError):
            return Record()
        short, long = sorted(image.size)
        whole = short <= self.resize and long <= min(self.aspect * self.resize, MAX_ASPECT * short)
        pixels = np.asarray(image if whole else fit(image, self.resize, self.aspect))
        height, width, _ = pixels.shape
        jpeg = self.encoding == "jpeg" or (self.encoding == "auto" and height * width > SMALL)
        stored = simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, "RGB", "420") if jpeg else pixels.tobytes()
        digest = checksum(original if isinstance(original, bytes) else original.tobytes())
        return Record(stored, height, width, jpeg, whole, digest)


def check_room(folder: Path, splits: list[tuple[list[Example], Encoder]]) -> None:
    """Stop before packing if the disk cannot hold the result, judging by a sample where in doubt."""
    room = shutil.disk_usage(folder).free + sum(path.stat().st_size for path in folder.iterdir())
    if sum(len(examples) * 3 * encode.aspect * encode.resize**2 for examples, encode in splits) < room:
        return
    needed = 0.0
    for examples, encode in splits:
        sample = [example.file for example in examples[:: 1 + len(examples) // 100]]
        lengths = [len(record.content) for chunk in _encoded(sample, encode) for record in chunk]
        needed += len(examples) * (sum(lengths) / len(lengths) + ROW.itemsize)
    if needed > room:
        raise UserError(
            f"The pack needs about {needed / 1e6:,.0f} MB, and {folder.parent} has "
            f"{room / 1e6:,.0f} MB free. Free some space, or give a --pack-dir on another disk."
        )


def write_split(
    folder: Path, name: str, examples: list[Example], classes: list[str], encode: Encoder
) -> dict[str, int]:
    """Write one split's three files, and return its seal for the manifest."""
    labels = {label: number for number, label in enumerate(classes)}
    order = sorted(range(len(examples)), key=lambda i: (examples[i].label, examples[i].file.name))
    ranks = np.argsort(order)
    paths = {part: folder / f"{name}.{part}" for part in ("records", "index", "names")}

    def rows_of(chunk: list[Record], start: int, offset: int) -> bytes:
        rows = []
        for i, (content, *form, digest) in enumerate(chunk, start):
            label = labels[examples[i].label]
            rows.append((offset, len(content), *form, checksum(content), digest, label, ranks[i]))
            offset += len(content)
        return np.array(rows, ROW).tobytes()

    done, end = _sound_part(paths["records"], paths["index"])
    with (
        paths["records"].open("ab") as records,
        paths["index"].open("ab") as index,
        paths["names"].open("wb") as names,
        progress(f"Packing {name}", len(examples), done) as advance,
    ):
        records.truncate(end)
        index.truncate(done * ROW.itemsize)
        for chunk in _encoded((example.file for example in examples[done:]), encode):
            rows = rows_of(chunk, done, end)
            end += records.write(b"".join(record.content for record in chunk))
            index.write(rows)
            done += len(chunk)
            advance(len(chunk))
        names.writelines(examples[i].file.name.encode(errors="surrogateescape") + b"\0" for i in order)
        for file in (records, index, names):
            file.flush()
            os.fsync(file.fileno())
    return {"bytes": end} | {part: checksum(paths[part].read_bytes()) for part in ("index", "names")}


def _sound_part(records: Path, index: Path) -> tuple[int, int]:
    """How many records an interrupted build wrote in full, and where they end."""
    if not (records.exists() and index.exists()):
        return 0, 0
    rows = np.fromfile(index, ROW, index.stat().st_size // ROW.itemsize)
    end = 0
    with records.open("rb") as file:
        for count, row in enumerate(rows):
            if row["offset"] != end or checksum(file.read(row["length"])) != row["checksum"]:
                return count, end
            end = file.tell()
    return len(rows), end


def _encoded(files: Iterable[File], encode: Encoder) -> Iterator[list[Record]]:
    """The files' records in order, a chunk at a time. Pillow and simplejpeg work outside the GIL."""
    threads = cores()
    ahead = 2 * threads
    pending: deque[Future[list[Record]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for chunk in _chunks(files):
                pending.append(pool.submit(list, map(encode, chunk)))
                while len(pending) > ahead:
                    yield (records := pending.popleft().result())
                    # Thumbnails are all Python, and go twice as fast when no threads compete for the GIL.
                    ahead = 0 if all(r.whole and r.height * r.width <= SMALL for r in records) else 2 * threads
            yield from (future.result() for future in pending)
        finally:
            pool.shutdown(cancel_futures=True)


def _chunks(files: Iterable[File]) -> Iterator[list[str | bytes | np.ndarray]]:
    """Archives are read here, front to back. Files on a disk are left for the threads to read."""
    chunk, size = [], 0
    for file in files:
        chunk.append(file.content if isinstance(file.content, str) else file.content())
        size += file.size
        if len(chunk) == CHUNK_FILES or size > CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
