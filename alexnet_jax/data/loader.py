"""Batches. A training batch is a function of the seed and the step, so the loader has no state to save."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import lru_cache
from typing import Literal

import numpy as np

from alexnet_jax.data.cores import cores
from alexnet_jax.data.crops import Crop as Cropping
from alexnet_jax.data.pack import Split

MAX_THREADS = 16  # by default: more would mostly queue for the GIL
PIECE_BYTES = 2**23  # of a batch, filled by one thread
SHUFFLE, CROP = 0, 1  # streams of random numbers

type Crop = Literal["random", "resized", "center"]
type Batches = Generator[tuple[np.ndarray, np.ndarray]]
type Plan = tuple[np.ndarray, Callable[[int], np.ndarray | int]]  # a batch's labels, and each row's image


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, SHUFFLE, epoch]).permutation(count)


def batch_indices(count: int, *, seed: int, step: int, batch_size: int) -> np.ndarray:
    """One step's examples, out of an endless stream of shuffled epochs."""
    start, stop = step * batch_size, (step + 1) * batch_size
    epochs = range(start // count, (stop - 1) // count + 1)
    parts = [_shuffled(count, seed, e)[max(start - e * count, 0) : stop - e * count] for e in epochs]
    return np.concatenate(parts, dtype=np.int32)


def training_batches(
    split: Split,
    *,
    crop: Crop,
    size: int,
    seed: int,
    batch_size: int,
    start: int,
    rows: slice = slice(None),
    workers: int | None = None,
) -> Batches:
    """For ever from step `start`: uint8 (n, size, size, 3) crops and labels, for `rows` of each batch."""
    cropping = Cropping(crop, size, split.resize)

    def plan(step: int) -> Plan:
        indices = batch_indices(len(split), seed=seed, step=step, batch_size=batch_size)[rows]
        draws = np.random.default_rng([seed, CROP, step]).random((batch_size, cropping.draws))[rows]
        boxes = cropping.boxes(split.rows["height"][indices], split.rows["width"][indices], draws).tolist()

        def image(row: int) -> np.ndarray:
            return cropping.cut(split.stored(indices[row]), boxes[row])

        return split.labels[indices], image

    return _batches(plan, range(start, 2**40), len(range(batch_size)[rows]), size, workers)


def evaluation_batches(
    split: Split, *, batch_size: int, rows: slice = slice(None), workers: int | None = None
) -> Batches:
    """Every image's view once and in order. Black images labelled -1 fill the last batch."""

    def plan(step: int) -> Plan:
        indices = np.arange(step * batch_size, (step + 1) * batch_size)[rows]
        labels = np.where(indices < len(split), split.labels.take(indices, mode="clip"), -1)
        return labels, lambda row: split.view(indices[row]) if labels[row] >= 0 else 0

    steps = range(-(-len(split) // batch_size))
    return _batches(plan, steps, len(range(batch_size)[rows]), split.resize, workers)


def resident_images(split: Split, *, crop: Crop, size: int, limit_bytes: int) -> np.ndarray | None:
    """Every training image as (N, size, size, 3), if they fit and each has only one possible crop."""
    no_margin = size == split.resize and (split.rows["height"] == split.rows["width"]).all()
    if len(split) * size * size * 3 > limit_bytes or not (crop == "center" or (crop == "random" and no_margin)):
        return None
    images = np.empty((len(split), size, size, 3), np.uint8)
    centre = Cropping("center", size, split.resize)
    for index, box in enumerate(centre.boxes(split.rows["height"], split.rows["width"], np.empty(0)).tolist()):
        images[index] = centre.cut(split.stored(index), box)
    return images


def _empty(shape: tuple[int, ...], spare: deque[np.ndarray]) -> np.ndarray:
    """A uint8 array at a multiple of 64 bytes, which a CPU device takes over without a copy.

    Its memory joins `spare` once nothing refers to it, because new pages cost as much as filling them does.
    """
    memory = spare.pop() if spare else np.empty(math.prod(shape) + 64, np.uint8)
    owner = np.frombuffer(memory.data, np.uint8, math.prod(shape), offset=-memory.ctypes.data % 64)
    weakref.finalize(owner, spare.append, memory)  # every view of it holds on to the owner
    return owner.reshape(shape)


def _batches(plan: Callable[[int], Plan], steps: range, count: int, size: int, workers: int | None) -> Batches:
    """Grain's threads fill each batch in place, a piece each, so memory does not grow with their number."""
    import grain  # late: it takes a second

    threads = min(cores(), MAX_THREADS) if workers is None else workers
    piece_rows = max(1, PIECE_BYTES // (size * size * 3))
    pieces = max(1, -(-count // piece_rows))
    filling: dict[int, np.ndarray] = {}
    spare: deque[np.ndarray] = deque(maxlen=4)
    lock = threading.Lock()

    def fill(task: int) -> np.ndarray:
        batch, piece = divmod(task, pieces)
        with lock:
            if batch not in filling:
                filling[batch] = _empty((count, size, size, 3), spare)
            images = filling[batch]
        labels, image = plan(steps[batch])
        for row in range(piece * count // pieces, (piece + 1) * count // pieces):
            images[row] = image(row)
        return labels

    ahead = grain.ReadOptions(threads, prefetch_buffer_size=2 * max(threads, pieces) if threads else 0)
    tasks = grain.MapDataset.range(len(steps) * pieces).map(fill).to_iter_dataset(ahead)
    with closing(iter(tasks)) as filled:
        for task, labels in enumerate(filled):
            if task % pieces == pieces - 1:
                yield filling.pop(task // pieces), labels
