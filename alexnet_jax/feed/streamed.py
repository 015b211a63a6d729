"""Training crops that the host cuts and sends, a batch at a time and several batches at once."""

import itertools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from functools import lru_cache, partial

import jax
import numpy as np

from alexnet_jax.data.crops import Crop
from alexnet_jax.data.memory import GrainSplit
from alexnet_jax.data.order import Order
from alexnet_jax.data.pack import Split
from alexnet_jax.data.reader import Reader, cropped_picture
from alexnet_jax.feed.shards import Shards


class Streamed:
    def __init__(self, split: Split, shards: Shards, order: Order, workers: int | None) -> None:
        self.split, self.shards, self.order, self.workers = split, shards, order, workers

    def shapes(self, crop: Crop) -> dict[str, jax.ShapeDtypeStruct]:
        fields = self.split.fields if isinstance(self.split, GrainSplit) else {}
        rows = {key: (value.shape, jax.dtypes.canonicalize_dtype(value.dtype)) for key, value in fields.items()}
        rows |= {"image": ((crop.size, crop.size, 3), np.dtype(np.uint8)), "label": ((), np.dtype(np.int32))}
        return {
            key: jax.ShapeDtypeStruct((self.order.batch, *shape), dtype, sharding=self.shards.sharding)
            for key, (shape, dtype) in rows.items()
        }

    def cut(self, crop: Crop, inputs: dict[str, jax.Array], step: jax.Array) -> dict[str, jax.Array]:
        return dict(inputs)

    def load(self, check_stop: Callable[[], None]) -> None:
        """Nothing stays on the devices."""

    def batches(self, crop: Crop, start: int) -> Generator[Future[dict[str, jax.Array]]]:
        split, own, shapes = self.split, self.shards.own_rows, self.shapes(crop)
        image_bytes = 3 * crop.size**2
        offsets = np.arange(len(own)) * image_bytes
        reader = Reader(split, images=len(own), buffer_bytes=len(own) * image_bytes, workers=self.workers)
        planning = threading.Lock()  # or every thread would work the same plan out
        plan = lru_cache(maxsize=2)(partial(self.order.plan, rows=own, crop=crop, split=split))

        def inputs(step: int) -> dict[str, jax.Array]:
            within = step % self.order.planned_steps
            with planning:
                examples, epochs, draws, boxes = (rows[within] for rows in plan(step - within))
            if isinstance(split, GrainSplit):
                batch = {key: np.empty((len(own), *shapes[key].shape[1:]), shapes[key].dtype) for key in split.fields}

                def picture(_: Split, example: int, row: int) -> np.ndarray:
                    """An element's size and label are known only once it is read."""
                    image, fields = split.drawn(example, int(epochs[row]))
                    for key, value in fields.items():
                        batch[key][row] = value
                    heights, widths = np.array(image.shape[:2])[:, None]
                    return crop.cut(image, crop.boxes(heights, widths, draws[row, None])[0].tolist())

                pixels = reader.read(picture, examples, np.arange(len(own)), offsets)
            else:
                batch = {"label": split.labels[examples]}
                pixels = reader.read(partial(cropped_picture, crop), examples, boxes, offsets)
            batch["image"] = pixels.reshape(-1, crop.size, crop.size, 3)
            return {key: self.shards.send(rows) for key, rows in batch.items()}

        with closing(reader):
            yield from reader.ahead(inputs, itertools.count(start))

    def close(self) -> None:
        """Workers belong to the generators of batches."""
