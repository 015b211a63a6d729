"""Filling buffers with a split's images: on every core, some way ahead, and in memory that is used again."""

import itertools
import math
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from alexnet_jax.data.cores import cores
from alexnet_jax.data.crops import Crop
from alexnet_jax.data.pack import Split
from alexnet_jax.data.workers import CHANNELS, Piece, ReadImage, Workers, nameless_file

MAX_WORKERS = 64  # by default: one trainer cannot hand out work to many more
MAX_THREADS = 16  # that read in the trainer's own process: more would queue for the GIL
THUMBNAIL = 96  # pixels: reading smaller images is mostly Python, and quickest in one thread
SMALL_JOB_SECONDS = 2.0  # of CPU time in threads, after which workers are worth starting
# Handing a piece to a worker costs the trainer the same whatever its size, so pieces are as large as these allow.
PIECE_IMAGES, FILLING_BYTES = 256, 2**29  # in one piece, and in all that are under way
SENDING = 3  # buffers on their way to the devices, while others are filled
KEPT = 8  # buffers that the caller, or JAX, may not have let go of yet


class Reader:
    """Reads up to `images` at a time into buffers of `buffer_bytes`.

    `workers` is a number of processes, 0 for one thread, or None: threads at first, and a process for each core once
    the job has proved large. A user's own objects need not be picklable, so they are always read by threads.
    """

    def __init__(self, split: Split, *, images: int, buffer_bytes: int, workers: int | None) -> None:
        self._split, self._buffer_bytes = split, buffer_bytes
        self._count = min(cores(), MAX_WORKERS if split.path else MAX_THREADS) if workers is None else max(1, workers)
        piece_bytes = FILLING_BYTES // (CHANNELS * self._count)
        self._piece_images = max(1, min(PIECE_IMAGES, piece_bytes * images // buffer_bytes))
        self._ahead = SENDING + math.ceil(CHANNELS * self._count / math.ceil(images / self._piece_images))

        threads = 1 if workers is None and split.resize < THUMBNAIL and split.path else min(self._count, MAX_THREADS)
        self._turns = threading.Semaphore(threads)
        self._seconds_left = math.inf if workers == 0 or not split.path else 0 if workers else SMALL_JOB_SECONDS
        self._workers: Workers | None = None
        self._starting, self._closed = threading.Lock(), threading.Event()
        self._writers = ThreadPoolExecutor(CHANNELS * self._count, "alexnet-writer")
        self._senders = ThreadPoolExecutor(self._ahead, "alexnet-sender")

        stride = math.ceil(buffer_bytes / mmap.PAGESIZE) * mmap.PAGESIZE  # aligned, so a CPU device need not copy
        self._spare = [stride * slot for slot in range(2 * self._ahead + KEPT)]  # where free buffers start
        self._file = nameless_file(stride * len(self._spare))
        self._memory = mmap.mmap(self._file.fileno(), 0)

    def ahead[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Generator[Future[R]]:
        """The future of `function(item)` for each item, with later ones under way. The function may call `read`."""
        futures = (self._senders.submit(function, item) for item in items)
        coming = deque(itertools.islice(futures, self._ahead - 1))
        try:
            while coming:
                coming.extend(itertools.islice(futures, 1))
                yield coming.popleft()
        finally:
            for future in coming:
                future.cancel()

    def read(self, picture: ReadImage, examples: np.ndarray, details: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """A flat uint8 buffer with `picture(split, example, details)` at each offset, and anything in between.

        It is written again only when nothing refers to it any more: on a CPU, a device's array may.
        """
        start, pieces = self._spare.pop(), math.ceil(len(examples) / self._piece_images)
        parts = [slice(i * len(examples) // pieces, (i + 1) * len(examples) // pieces) for i in range(pieces)]
        writing = [
            self._writers.submit(self._write, Piece(picture, examples[part], details[part], start + offsets[part]))
            for part in parts
        ]
        errors = [error for future in writing if (error := future.exception())]
        buffer = np.frombuffer(self._memory, np.uint8, self._buffer_bytes, start)
        if errors:
            self._spare.append(start)
            raise errors[0]
        if len(self._spare) < self._ahead:  # few are left, as the caller keeps its buffers: give it a copy
            buffer = buffer.copy()
            self._spare.append(start)
        else:
            weakref.finalize(buffer, self._spare.append, start)  # every view of it holds on to it
        return buffer

    def _write(self, piece: Piece) -> None:
        if self._seconds_left > 0:
            with self._turns:
                began = time.thread_time()
                piece.write(self._split, self._memory, self._closed.is_set)
                self._seconds_left -= time.thread_time() - began
        else:
            with self._starting:
                self._workers = workers = self._workers or Workers(self._split, self._file, self._count)
            workers.write(piece)

    def close(self) -> None:
        """Ends the threads and the workers. The memory goes with the last buffer that is in use."""
        self._closed.set()
        self._senders.shutdown(wait=False, cancel_futures=True)
        self._writers.shutdown(wait=False, cancel_futures=True)
        for threads in (self._writers, self._senders):
            if self._workers:  # first so that no writer waits for one, and again in case a writer just started them
                self._workers.close()
            threads.shutdown()
        self._file.close()
        del self._memory, self._workers


def stored_picture(split: Split, example: int, _: object) -> np.ndarray:
    return split.stored(example)


def view_picture(split: Split, example: int, _: object) -> np.ndarray:
    return split.view(example)


def cropped_picture(crop: Crop, split: Split, example: int, box: list[int]) -> np.ndarray:
    return crop.cut(split.stored(example), box)
