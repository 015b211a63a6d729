"""Training images that stay on the devices. Each device holds the stripes of its rows, and cuts its own crops."""

import itertools
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from alexnet_jax.console import progress
from alexnet_jax.data.crops import Box, Crop
from alexnet_jax.data.order import Order, held_stripes
from alexnet_jax.data.pack import Split
from alexnet_jax.data.pages import Paging
from alexnet_jax.data.reader import Reader, stored_picture
from alexnet_jax.feed.cutting import resampled, windows
from alexnet_jax.feed.shards import Shards

COLUMNS = 4 + len(Box._fields)  # label, page, offset and the image's width, and then the box


class Holding(NamedTuple):
    """A device's examples, in the pack's order, and where each lies."""

    examples: np.ndarray
    page: np.ndarray
    offset: np.ndarray


class Resident:
    def __init__(self, split: Split, shards: Shards, order: Order, workers: int | None) -> None:
        self.split, self.shards, self.order, self.workers = split, shards, order, workers
        self.table_steps = order.planned_steps
        self.stripes = [held_stripes(order.stripes, shard, shards.count) for shard in range(shards.count)]
        self.pages: jax.Array | None = None

    @cached_property
    def _sides(self) -> np.ndarray:
        return np.array([self.split.rows["height"], self.split.rows["width"]], np.int64)

    @cached_property
    def _image_bytes(self) -> np.ndarray:
        return 3 * self._sides.prod(axis=0)

    @cached_property
    def _paging(self) -> Paging:
        most = max(self._image_bytes[self.order.members(stripes)].sum() for stripes in set(self.stripes))
        return Paging.of(int(most), int(self._image_bytes.max()))

    @cached_property
    def _holdings(self) -> dict[range, Holding]:
        """By the stripes in them, for this process's devices."""
        members = {self.stripes[shard]: self.order.members(self.stripes[shard]) for shard in self.shards.own}
        return {key: Holding(held, *self._paging.locate(self._image_bytes[held])) for key, held in members.items()}

    def shapes(self, crop: Crop) -> dict[str, jax.ShapeDtypeStruct]:
        return {"pages": self._pages_shape(), "table": self._table_shape()}

    def _pages_shape(self) -> jax.ShapeDtypeStruct:
        shape = self.shards.count * self._paging.pages, self._paging.page_bytes
        return jax.ShapeDtypeStruct(shape, np.uint8, sharding=self.shards.along(0))

    def _table_shape(self) -> jax.ShapeDtypeStruct:
        shape = self.table_steps, self.order.batch, COLUMNS
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=self.shards.along(1))

    def cut(self, crop: Crop, inputs: dict[str, jax.Array], step: jax.Array) -> dict[str, jax.Array]:
        taps = crop.taps(*self._sides)
        cut = windows if taps == 1 else partial(resampled, taps=taps)
        rows, tables = self.shards.along(0), self.shards.along(1)

        @partial(
            jax.shard_map, mesh=rows.mesh, in_specs=(rows.spec, tables.spec, P()), out_specs=rows.spec, check_vma=False
        )
        def on_each_device(pages: jax.Array, table: jax.Array, step: jax.Array) -> dict[str, jax.Array]:
            label, page, offset, width, *box = table[step % self.table_steps].T
            images = cut(pages, page, offset, width, Box(*box), crop.size)
            return {"image": lax.optimization_barrier(images), "label": label}  # gathered once, whatever reads them

        return on_each_device(inputs["pages"], inputs["table"], step)

    def load(self, check_stop: Callable[[], None]) -> None:
        """A page at a time, so the host holds a few pages whatever the size of the data."""
        if self.pages is not None:
            return
        paging, holdings = self._paging, self._holdings
        shape = paging.pages, paging.page_bytes
        stripes_of = {device: self.stripes[shard] for device, shard in self.shards.of_device.items()}
        total = sum(len(holding.examples) for holding in holdings.values())
        images = -(-total // (paging.pages * len(holdings)))
        reader = Reader(self.split, images=images, buffer_bytes=paging.page_bytes, workers=self.workers)

        def send(task: tuple[int, range]) -> tuple[int, dict[Any, jax.Array]]:
            page, stripes = task
            part = slice(*np.searchsorted(holdings[stripes].page, [page, page + 1]))
            examples = holdings[stripes].examples[part]
            pixels = reader.read(stored_picture, examples, examples, holdings[stripes].offset[part])[None]
            devices = [device for device in stripes_of if stripes_of[device] == stripes]
            return len(examples), {device: jax.device_put(pixels, device).block_until_ready() for device in devices}

        stores: dict[Any, jax.Array] = {}
        with closing(reader), progress("Loading the images", total) as advance:
            arriving = reader.ahead(send, itertools.product(range(paging.pages), holdings))
            for page in range(paging.pages):
                check_stop()
                for future in itertools.islice(arriving, len(holdings)):
                    count, sent = future.result()
                    for device, pixels in sent.items():
                        number = jax.device_put(np.int32(page), device)
                        stores[device] = _write_page(stores[device], pixels, number) if page else _begin(pixels, shape)
                        stores[device].block_until_ready()
                    advance(count)
        whole = self._pages_shape()
        self.pages = jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, list(stores.values()))

    def batches(self, crop: Crop, start: int) -> Generator[Future[dict[str, jax.Array]]]:
        if (pages := self.pages) is None:
            raise RuntimeError("load() comes before batches()")

        def inputs(first: int) -> dict[str, jax.Array]:
            return {"pages": pages, "table": self.shards.send(self._table(crop, first), axis=1)}

        first = start - start % self.table_steps
        with ThreadPoolExecutor(1, "alexnet-tables") as planner:
            coming = planner.submit(inputs, first)
            while True:
                first += self.table_steps
                current, coming = coming, planner.submit(inputs, first)
                for _ in range(max(start, first - self.table_steps), first):
                    yield current

    def _table(self, crop: Crop, first: int) -> np.ndarray:
        """int32 (steps, this process's rows, COLUMNS)."""
        examples, _, _, boxes = self.order.plan(first, self.shards.own_rows, crop, self.split)
        table = np.empty((*examples.shape, COLUMNS), np.int32)
        table[..., 0], table[..., 3], table[..., 4:] = self.split.labels[examples], self._sides[1, examples], boxes
        count = len(self.shards.own)
        for shard, drawn, part in zip(
            self.shards.own, np.hsplit(examples, count), np.hsplit(table, count), strict=True
        ):
            holding = self._holdings[self.stripes[shard]]
            places = np.searchsorted(holding.examples, drawn)
            part[..., 1], part[..., 2] = holding.page[places], holding.offset[places]
        return table

    def close(self) -> None:
        self.pages = None


def _begin(first_page: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """A device's store, with its first page in place."""
    return first_page if shape[0] == 1 else _repeated(first_page, shape)


_repeated = jax.jit(jnp.broadcast_to, static_argnums=1)


@partial(jax.jit, donate_argnums=0)
def _write_page(store: jax.Array, pixels: jax.Array, page: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(store, pixels, page, axis=0)
