"""From users' files to a pack's records, on every core.

Pillow parses headers and metadata in Python, holding the GIL, so a long job goes to processes.
"""

import math
import os
import pickle
import queue
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import simplejpeg

from alexnet_jax.data.copies import SKETCH, sketch
from alexnet_jax.data.cores import cores
from alexnet_jax.data.depth import Levels
from alexnet_jax.data.images import ABSENT, Unreadable, cannot_read, decode, pillow_limits, resize_and_trim
from alexnet_jax.data.pack import ROW, checksum
from alexnet_jax.data.workers import start_worker
from alexnet_jax.errors import UserError

if TYPE_CHECKING:
    from alexnet_jax.data.sources.listing import Example

JPEG_QUALITY = 90
MAX_ASPECT = 4  # a training image keeps its shape up to this, and a longer one loses its ends
SMALL = 96 * 96  # pixels: up to here raw costs little, and JPEG's blocks would be a good part of the picture
CHUNK_SECONDS, CHUNK_FILES, CHUNK_BYTES = 0.1, 256, 2**23  # one task, at most
WORTH_THREADS = 0.0005  # seconds a file: thumbnails are all Python, and threads would only compete for the GIL
WORTH_PROCESSES = 2.0  # seconds of work left

type Content = str | bytes | np.ndarray  # a path, a file's bytes, or pixels
type Task = list[tuple[str, Content]]  # with each file's name


class Encoded(NamedTuple):
    content: bytes = b""
    height: int = 0
    width: int = 0
    jpeg: bool = False
    whole: bool = True
    digest: int = 0
    sketch: bytes = b""
    pixels: int = 0
    range: Levels = (math.nan, math.nan)


class Chunk(NamedTuple):
    """Some files' share of a pack."""

    records: bytes
    rows: np.ndarray  # with offsets into `records`, and as yet no labels or ranks
    sketches: bytes
    reasons: dict[str, str]  # by name, why a file could not be read
    absent: list[str]  # paths that could not be opened


@dataclass(frozen=True)
class Encoder:
    resize: int
    encoding: str  # auto, jpeg or raw for training images; view for those that are scored
    levels: Levels | None = None
    sketches: bool = False
    donors: tuple["Donor", ...] = ()

    @property
    def aspect(self) -> int:
        return 1 if self.encoding == "view" else MAX_ASPECT

    @property
    def lossy(self) -> bool:
        return self.encoding in ("auto", "jpeg")

    def is_jpeg(self, height: Any, width: Any) -> Any:
        """Whether an image of this size, or each of an array of sizes, is stored as JPEG."""
        return height * width > {"jpeg": 0, "auto": SMALL}.get(self.encoding, math.inf)

    def __call__(self, task: Task) -> Chunk:
        """Only a file's content, a broken link or its permissions make it unreadable. A failing disk stops the job."""
        records, reasons, absent = [], {}, []
        with pillow_limits():
            for name, content in task:
                record = Encoded()
                try:
                    record = self._record(name, content)
                except Unreadable as error:
                    reasons[name] = error.reason
                except (OSError, MemoryError) as error:
                    number = getattr(error, "errno", None)
                    if not (isinstance(content, str) and number in ABSENT and os.path.lexists(content)):
                        raise cannot_read(name, error) from error
                    reasons[name] = "forbidden" if isinstance(error, PermissionError) else "a broken link"
                    absent.append(content)
                records.append(record)
        rows, offset = [], 0
        for stored, *form, digest, drawn, pixels, extent in records:
            sketched = checksum(drawn) if drawn else 0
            rows.append((offset, len(stored), *form, checksum(stored), digest, 0, 0, sketched, pixels, extent))
            offset += len(stored) + len(drawn)
        sketches = b"".join(record.sketch or bytes(SKETCH.itemsize) for record in records) if self.sketches else b""
        return Chunk(b"".join(r.content + r.sketch for r in records), np.array(rows, ROW), sketches, reasons, absent)

    def _record(self, name: str, content: Content) -> Encoded:
        if isinstance(content, str):
            with open(content, "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast, and there may be millions)
                content = file.read()
        digest = checksum(content if isinstance(content, bytes) else content.tobytes())
        for donor in self.donors:
            if record := donor.record(digest, self):
                return record
        image, extent = decode(content, name, max(self.resize + 1, 256) if self.lossy else 0, self.levels)
        short, long = sorted(image.size)
        whole = short <= self.resize and long <= min(self.aspect * self.resize, MAX_ASPECT * short)
        kept = image if whole else resize_and_trim(image, self.resize, self.aspect)
        jpeg = self.is_jpeg(kept.height, kept.width)
        raw = image.tobytes()
        if jpeg:
            stored = simplejpeg.encode_jpeg(np.asarray(kept), JPEG_QUALITY, "RGB", "420")
        else:
            stored = raw if whole else kept.tobytes()
        drawn, extent = sketch(image) if self.sketches else b"", extent or (math.nan, math.nan)
        return Encoded(stored, kept.height, kept.width, jpeg, whole, digest, drawn, checksum(raw), extent)


class Donor:
    """A split of an earlier pack or draft of the same source, whose records need not be made again."""

    def __init__(self, index: Path, rows: np.ndarray, made_by: Encoder) -> None:
        self.index, self.records, self.made_by = str(index), str(index.with_suffix(".records")), made_by
        self.places = np.argsort(rows["digest"]).astype(np.uint32)
        self.digests = rows["digest"][self.places]

    def suits(self, encoder: Encoder) -> bool:
        return all(getattr(encoder, key) == getattr(self.made_by, key) for key in ("resize", "aspect", "lossy"))

    def record(self, digest: int, encoder: Encoder) -> Encoded | None:
        """What `encoder` would make of the file with this digest, if that is here and sound."""
        at = self.digests.searchsorted(np.uint64(digest))
        if at == len(self.digests) or self.digests[at] != digest:
            return None
        try:
            row: Any = np.frombuffer(_read(self.index, int(self.places[at]) * ROW.itemsize, ROW.itemsize), ROW).item()
            offset, length, height, width, jpeg, whole, expected, found, _, _, sketched, pixels, extent = row
            both = _read(self.records, offset, length + SKETCH.itemsize * encoder.sketches)
        except (OSError, ValueError):  # it has been cleaned away meanwhile
            return None
        stored, drawn = both[:length], both[length:]
        sound = (
            found == digest and checksum(stored) == expected and (not encoder.sketches or checksum(drawn) == sketched)
        )
        same = jpeg == encoder.is_jpeg(height, width) and (
            math.isnan(extent[0]) or encoder.levels == self.made_by.levels
        )
        return Encoded(stored, height, width, jpeg, whole, digest, drawn, pixels, extent) if sound and same else None


def _read(path: str, offset: int, length: int) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return os.pread(file.fileno(), length, offset)


def encoded(examples: Sequence["Example"], encode: Encoder) -> Generator[Chunk]:
    """The examples' records in order. The first are timed in this thread, to choose threads or processes."""
    done, count, pace = 0, 1, 0.0
    most = max(1, min(CHUNK_FILES, CHUNK_BYTES // (4 * encode.resize**2)))  # files in a task, by their records' size

    def next_task() -> Task:
        """Archives are read here, front to back. Files on a disk are left for whoever encodes them."""
        nonlocal done
        task, size = [], 0
        for file, _ in examples[done : done + count]:
            task.append((file.name, file.content if isinstance(file.content, str) else file.content()))
            size += file.size
            if size > CHUNK_BYTES:
                break
        done += len(task)
        return task

    while done < len(examples):
        if cores() > 1 and (pace > WORTH_THREADS or pace * (len(examples) - done) > WORTH_PROCESSES):
            break
        task, start = next_task(), time.perf_counter()
        chunk = encode(task)
        if done > 1:  # the first file also pays for imports
            pace = (time.perf_counter() - start) / len(task)
        count = max(1, min(4 * count, most, int(CHUNK_SECONDS / max(pace, 1e-9))))
        yield chunk

    seconds = pace * (len(examples) - done)
    workers = min(cores(), max(1, len(examples) - done))
    count = max(1, min(most, int(min(CHUNK_SECONDS, seconds / (4 * workers)) / max(pace, 1e-9))))
    pending: deque[Future[Chunk]] = deque()
    with ThreadPoolExecutor(workers) as pool, ExitStack() as stack:
        work = stack.enter_context(_processes(encode, workers)) if seconds > WORTH_PROCESSES else encode
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        while pending or done < len(examples):
            while done < len(examples) and len(pending) < 4 * workers:
                pending.append(pool.submit(work, next_task()))
            yield pending.popleft().result()


@contextmanager
def _processes(encode: Encoder, count: int) -> Iterator[Callable[[Task], Chunk]]:
    """A function that runs `encode` in one of `count` processes. As many threads may call it at once."""
    idle: queue.SimpleQueue[tuple[Any, Encoder | None]] = queue.SimpleQueue()

    def work(task: Task) -> Chunk:
        process, new_encoder = idle.get()
        try:
            pickle.dump((new_encoder, task), process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise UserError(
                f"A process that was packing {task[0][0]} and the files after it has died, perhaps for lack of memory."
            ) from error
        finally:
            idle.put((process, None))
        if isinstance(result, str):
            raise UserError(result)
        return result

    def end(process: subprocess.Popen) -> None:
        process.kill()
        with suppress(BrokenPipeError), process:
            pass

    with ExitStack() as stack:
        for _ in range(count):
            process = start_worker(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.callback(end, process)
            idle.put((process, encode))
        yield work


def serve() -> None:
    """A worker's main loop. It ends when its pipes close, so also when its parent is killed."""
    encode: Any = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            new_encoder, task = pickle.load(sys.stdin.buffer)
            encode = new_encoder or encode
            try:
                result = encode(task)
            except UserError as error:
                result = str(error)
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # without another attempt to flush


if __name__ == "__main__":
    from alexnet_jax.data import encoding  # under its own name, which is how pickles know its classes

    encoding.serve()
