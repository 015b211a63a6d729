"""Training batches on a mesh. Each is a function of the seed and the step, wherever the images are kept."""

import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

import jax
from jax.sharding import NamedSharding

from alexnet_jax.data.crops import Crop
from alexnet_jax.data.order import Order
from alexnet_jax.data.pack import Split
from alexnet_jax.feed.place import Place
from alexnet_jax.feed.resident import Resident
from alexnet_jax.feed.shards import Shards
from alexnet_jax.feed.streamed import Streamed

type Sent = dict[str, jax.Array]
type Batches = Generator[Future[Any]]  # each step's inputs, which are done once they are on the devices


def finished(inputs: Any) -> Future[Any]:
    """The future of inputs that are on the devices already."""
    future: Future[Any] = Future()
    future.set_result(inputs)
    return future


class Feed:
    """The host's half of the input, `batches`, and the device's half, `cut`.

    `sharding` is that of a batch's leading axis. `workers` is a number of processes, 0 for one thread, or None to
    suit the cores and the size of the job.
    """

    def __init__(
        self,
        split: Split,
        sharding: NamedSharding,
        *,
        batch: int,
        seed: int,
        stripes: int,
        place: Place,
        workers: int | None,
    ) -> None:
        source = Resident if place == "device" else Streamed
        self._source = source(split, Shards(sharding, batch), Order(len(split), batch, seed, stripes), workers)
        self._generators: weakref.WeakSet[Batches] = weakref.WeakSet()

    def shapes(self, crop: Crop) -> dict[str, jax.ShapeDtypeStruct]:
        """Of one step's inputs, with their shardings. Nothing need be loaded yet."""
        return self._source.shapes(crop)

    def cut(self, crop: Crop, inputs: Sent, step: jax.Array) -> dict[str, jax.Array]:
        """The global batch: uint8 "image", int32 "label" and the data's other keys. Pure, for use under `jit`."""
        return self._source.cut(crop, inputs, step)

    def load(self, check_stop: Callable[[], None]) -> None:
        """Puts resident images on the devices, once. Every process calls `check_stop` equally often meanwhile."""
        self._source.load(check_stop)

    def batches(self, crop: Crop, start: int) -> Batches:
        """Without waiting, the future inputs of each step from `start` on: done once they are on the devices.

        Steps may share inputs, so they must not be donated.
        """
        self._generators.add(generator := self._source.batches(crop, start))
        return generator

    def close(self) -> None:
        """Ends the workers, and lets go of shared memory and resident images."""
        for generator in list(self._generators):
            generator.close()
        self._source.close()
