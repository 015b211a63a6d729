"""Whatever a user calls pictures, as batches of views that are decoded on every core."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from alexnet_jax.config import Preprocessing
from alexnet_jax.data.cores import cores
from alexnet_jax.data.images import evaluation_view, find_pictures, read_image
from alexnet_jax.data.pack import Split
from alexnet_jax.errors import UserError

type Picture = str | Path | bytes | IO[bytes] | Image.Image | np.ndarray
type Pictures = Picture | Iterable[Picture]  # a path may also be a folder's
type Skip = Callable[[Any, UserError], None]  # is handed each unreadable picture, which then gets no row
BATCH = 128


@dataclass(frozen=True)
class ViewBatch:
    items: list[Any]
    views: np.ndarray  # uint8 (batch, side, side, 3): the items' views, and black ones that fill the batch


def list_pictures(images: Pictures) -> list[Any]:
    """One entry for each picture, in the order of the results. A folder gives its pictures, in depth and sorted."""
    single = isinstance(images, str | bytes) or hasattr(images, "read") or not isinstance(images, Iterable)
    if single or (isinstance(images, np.ndarray) and images.ndim < 4):
        images = [images]  # type: ignore[list-item]
    pictures: list[Any] = []
    for image in images:  # type: ignore[union-attr]
        if isinstance(image, str | Path) and Path(image).is_dir():
            pictures += find_pictures(Path(image))
        else:
            pictures.append(_content(image) if hasattr(image, "read") else image)
    return pictures


def _content(file: Any) -> bytes:
    """From the start, as Pillow reads it."""
    if file.closed or not isinstance(file.read(0), bytes):
        raise UserError(f'{getattr(file, "name", "A file")} is closed, or open as text. Open it with mode "rb".')
    if file.seekable():
        file.seek(0)
    return file.read()


def picture_batches(images: Pictures, preprocessing: Preprocessing, skip: Skip | None = None) -> Iterator[ViewBatch]:
    def view(picture: Any) -> np.ndarray:
        return evaluation_view(read_image(picture, levels=preprocessing.levels), preprocessing.resize)

    pictures = list_pictures(images)
    return view_batches(pictures, view, batch_for(len(pictures)), skip=skip)


def split_batches(split: Split, indices: Any, size: int, workers: int | None = None) -> Iterator[ViewBatch]:
    """The items are `indices`."""
    return view_batches(indices, split.view, size, workers)


def view_batches(
    items: Sequence[Any],
    view: Callable[[Any], np.ndarray],
    size: int,
    workers: int | None = None,
    skip: Skip | None = None,
) -> Iterator[ViewBatch]:
    """Threads work a batch ahead, so that one large picture leaves no core idle. Pillow releases the GIL."""

    def attempt(item: Any) -> np.ndarray | UserError:
        try:
            return view(item)
        except UserError as error:
            return error

    threads = cores() if workers is None else workers
    with ThreadPoolExecutor(threads or 1) as pool:
        start = pool.map if threads and len(items) > 1 else map
        started = ((chunk, start(attempt, chunk)) for chunk in itertools.batched(items, size))
        for (chunk, results), _ in itertools.pairwise(itertools.chain(started, [((), iter(()))])):
            kept, views = [], []
            for item, result in zip(chunk, results, strict=True):
                if not isinstance(result, UserError):
                    kept.append(item)
                    views.append(result)
                elif skip:
                    skip(item, result)
                else:
                    raise result
            if kept:
                yield ViewBatch(kept, np.stack(views + [np.zeros_like(views[0])] * (size - len(views))))


def batch_for(count: int) -> int:
    """A size that splits `count` pictures evenly, out of few enough sizes that compiled programs are reused."""
    even = math.ceil(count / math.ceil(count / BATCH)) if count else 1
    return 1 << (even - 1).bit_length() if even < 16 else -(-even // 16) * 16
