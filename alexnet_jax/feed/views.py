"""Evaluation views on a mesh."""

from collections.abc import Iterator
from contextlib import closing

import jax
import numpy as np
from jax.sharding import NamedSharding

from alexnet_jax.data.pack import Split
from alexnet_jax.data.reader import Reader, view_picture
from alexnet_jax.feed.place import Place
from alexnet_jax.feed.shards import Shards


class Views:
    """Batches of uint8 (batch, resize, resize, 3) views and int32 labels: every image once, and in order.

    Black images labelled -1 fill the last batch. With `place="device"`, the first whole pass is kept on the devices.
    """

    def __init__(self, split: Split, sharding: NamedSharding, *, batch: int, place: Place, workers: int | None) -> None:
        self._split, self._shards, self._place, self._workers = split, Shards(sharding, batch), place, workers
        self._reader: Reader | None = None
        self._kept: list[tuple[jax.Array, jax.Array]] = []

    def __len__(self) -> int:
        return -(-len(self._split) // self._shards.batch)

    def __iter__(self) -> Iterator[tuple[jax.Array, jax.Array]]:
        if self._kept:
            yield from self._kept
            return
        split, shards = self._split, self._shards
        rows, image_bytes = len(shards.own_rows), 3 * split.resize**2
        reader = self._reader or Reader(split, images=rows, buffer_bytes=rows * image_bytes, workers=self._workers)
        self._reader = reader

        def send(number: int) -> tuple[jax.Array, jax.Array]:
            examples = number * shards.batch + shards.own_rows
            examples = examples[examples < len(split)]
            pixels = reader.read(view_picture, examples, examples, np.arange(len(examples)) * image_bytes)
            pixels[len(examples) * image_bytes :] = 0
            labels = np.full(rows, -1, np.int32)
            labels[: len(examples)] = split.labels[examples]
            return shards.send(pixels.reshape(rows, split.resize, split.resize, 3)), shards.send(labels)

        kept = []
        with closing(reader.ahead(send, range(len(self)))) as futures:
            for future in futures:
                if self._place == "device":
                    kept.append(future.result())
                yield future.result()
        if kept:
            self.close()
            self._kept = kept

    def close(self) -> None:
        """Ends the workers, and lets go of what is on the devices."""
        if self._reader:
            self._reader.close()
        self._reader, self._kept = None, []
