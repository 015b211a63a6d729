"""Which rows of a batch lie on which devices."""

import math

import jax
import numpy as np
from jax import P
from jax.sharding import NamedSharding


def count_shards(sharding: NamedSharding) -> int:
    """Into how many parts `sharding` cuts a leading axis."""
    axes = sharding.spec[0] if sharding.spec else None
    return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(axes))


class Shards:
    def __init__(self, sharding: NamedSharding, batch: int) -> None:
        self.sharding, self.batch, self.count = sharding, batch, count_shards(sharding)
        if batch % self.count:
            raise ValueError(f"A batch of {batch} cannot be cut into {self.count} equal shards")
        places = sharding.addressable_devices_indices_map((self.count,))
        self.of_device = {device: index[0].start or 0 for device, index in places.items() if index}
        self.own = sorted(set(self.of_device.values()))  # the shards on this process's devices
        self.own_rows = np.arange(batch).reshape(self.count, -1)[self.own].ravel()

    def along(self, axis: int) -> NamedSharding:
        """The sharding of an array that has the batch's rows along `axis`."""
        return NamedSharding(self.sharding.mesh, P(*[None] * axis, *self.sharding.spec)) if axis else self.sharding

    def send(self, rows: np.ndarray, axis: int = 0) -> jax.Array:
        """A global array, from each process's own rows. Returns when they are on the devices."""
        shape = (*rows.shape[:axis], self.batch, *rows.shape[axis + 1 :])
        return jax.make_array_from_process_local_data(self.along(axis), rows, shape).block_until_ready()
