"""Processes that read a pack's images into memory that they share with the trainer.

They are plain subprocesses, so they import neither JAX nor the user's script. The memory is a file without a name,
which needs no room in /dev/shm and goes when its last user does.
"""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

import numpy as np

from alexnet_jax.data.pack import ROW, Split
from alexnet_jax.errors import UserError

CHANNELS = 2  # to each worker, so that its next piece is waiting when it finishes one
# A terminal or a scheduler sends these to every process, and the trainer needs its workers until it has saved.
TRAINERS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")

type ReadImage = Callable[[Split, int, Any], np.ndarray]  # from a split, an example and its details


class Piece(NamedTuple):
    """Some images to write. The arrays have a row for each."""

    picture: ReadImage
    examples: np.ndarray
    details: np.ndarray
    offsets: np.ndarray

    def write(self, split: Split, memory: mmap.mmap, abandoned: Callable[[], bool] = lambda: False) -> None:
        rows = zip(self.examples.tolist(), self.details.tolist(), self.offsets.tolist(), strict=True)
        for example, details, offset in rows:
            if abandoned():
                raise CancelledError
            image = self.picture(split, example, details)
            np.ndarray(image.shape, np.uint8, memory, offset)[...] = image


def nameless_file(size: int) -> IO[bytes]:
    """Its pages take memory only once they are written."""
    file = os.fdopen(os.memfd_create("alexnet-batches"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    return file


def start_worker(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Run a module of this package on one thread, with the trainer's signals blocked. `options` are Popen's."""
    environment = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, TRAINERS_SIGNALS)  # inherited, so it holds from the start
    try:
        return subprocess.Popen([sys.executable, "-P", "-m", module, *map(str, arguments)], env=environment, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Workers:
    """`count` processes that write into `file`. CHANNELS × count threads may call `write` at once."""

    def __init__(self, split: Split, file: IO[bytes], count: int) -> None:
        self._split, self._failure = split, ""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: SimpleQueue[tuple[subprocess.Popen[bytes], Connection]] = SimpleQueue()
        try:
            channels = [self._start(file) for _ in range(count)]
        except OSError as error:
            self.close()
            self._failure = f"Cannot start {count} loader workers: {error.strerror}. Give fewer --workers."
            return
        for turn in zip(*channels, strict=True):
            for process, channel in zip(self._processes, turn, strict=True):
                self._idle.put((process, channel))

    def _start(self, file: IO[bytes]) -> tuple[Connection, ...]:
        ours, theirs = zip(*(Pipe() for _ in range(CHANNELS)), strict=True)
        files = [file.fileno(), *(channel.fileno() for channel in theirs)]
        arguments = self._split.path, self._split.resize, os.getpid(), *files
        self._processes.append(start_worker(__name__, *arguments, stdin=subprocess.DEVNULL, pass_fds=files))
        for channel in theirs:
            channel.close()
        return ours

    def write(self, piece: Piece) -> None:
        """A worker gets the pack's rows with the piece, so its memory does not grow with the pack."""
        if self._failure:
            raise UserError(self._failure)
        rows = self._split.rows.take(piece.examples).tobytes()
        process, channel = self._idle.get()
        try:
            channel.send((rows, piece._replace(examples=np.arange(len(piece.examples)))))
            mistake = channel.recv()
        except (EOFError, OSError):
            status = process.wait()
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"failed with status {status}"
            mistake = f"A loader worker {how}. If memory ran out, give fewer --workers."
        finally:
            self._idle.put((process, channel))
        if mistake:
            raise UserError(mistake)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def serve(records: str, resize: int, trainer: int, file: int, *ends: int) -> None:
    """A worker's main loop, which ends when the trainer does."""
    memory, channels = mmap.mmap(file, 0), [Connection(end) for end in ends]
    split = None
    with suppress(EOFError, ConnectionError):
        while os.getppid() == trainer:  # a fork of the trainer would keep the channels open
            for channel in filter(wait(channels, timeout=1).__contains__, channels):
                rows, piece = channel.recv()
                mistake = None
                try:
                    if split is None:
                        split = Split(Path(records), np.empty(0, ROW), np.empty(0, np.int32), resize, b"", [])
                    split.rows = np.frombuffer(rows, ROW)
                    piece.write(split, memory)
                except UserError as error:
                    mistake = str(error)
                except OSError as error:
                    mistake = f"Cannot read {records}: {error.strerror}. Keep the pack in place while it is in use."
                channel.send(mistake)


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
