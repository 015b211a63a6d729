"""Whether images stay on the devices or are streamed from the host."""

import os
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from alexnet_jax.data.crops import Crop
from alexnet_jax.data.memory import GrainSplit
from alexnet_jax.data.pack import Split
from alexnet_jax.data.pages import bytes_on_each_device
from alexnet_jax.errors import UserError
from alexnet_jax.feed.shards import count_shards

type Place = Literal["device", "host"]
type PlaceRequest = Literal["auto", "device", "host"]

HEADROOM = 0.05  # of a device's memory, for fragmentation and for pages and batches on their way
CPU_BYTES = 500_000_000  # a CPU device's memory is the host's, so by default only this much stays on each


def resident_bytes(split: Split, sharding: NamedSharding, *, stripes: int) -> int:
    """About what each device would hold of a training split."""
    pixels = (split.rows["height"].astype(np.int64) * split.rows["width"]).sum()
    return bytes_on_each_device(3 * int(pixels), stripes, count_shards(sharding))


def views_bytes(split: Split, sharding: NamedSharding) -> int:
    """About what each device would hold of a split's evaluation views."""
    return len(split) * 3 * split.resize**2 // count_shards(sharding)


def choose_place(
    requested: PlaceRequest,
    split: Split,
    sharding: NamedSharding,
    *,
    stripes: int,
    reserved_bytes: int,
    crops: Sequence[Crop] = (),
) -> Place:
    """Where a training split goes. Every process must call this, and all get the same answer.

    `reserved_bytes` is what each device will need besides what it holds now. `crops` are those that will be cut.
    """
    if isinstance(split, GrainSplit):
        if requested == "device":
            raise UserError("A grain data set's maps run on the host in each epoch, so its place is auto or host.")
        return "host"
    if requested == "host":
        return "host"
    needed, room = resident_bytes(split, sharding, stripes=stripes), _room(sharding, reserved_bytes)
    if requested == "device" and needed > room:
        raise UserError(
            f"The training images need {needed / 1e9:,.1f} GB on each device, and {max(room, 0) / 1e9:,.1f} GB is "
            "free beside the step. Give --input.place host, a smaller --input.resize, or more devices."
        )
    if requested == "auto" and _on_cpu(sharding):
        scales = any(crop.taps(split.rows["height"], split.rows["width"]) > 1 for crop in crops)
        if scales or needed > CPU_BYTES:  # on a CPU, OpenCV scales several times faster than XLA's gathers
            return "host"
    return "device" if needed <= room else "host"


def choose_views_place(requested: PlaceRequest, split: Split, sharding: NamedSharding, *, reserved_bytes: int) -> Place:
    """Where evaluation views go: on the devices if there is room, unless the host was requested."""
    needed = views_bytes(split, sharding)
    if requested == "host" or (_on_cpu(sharding) and needed > CPU_BYTES // 10):
        return "host"
    return "device" if needed <= _room(sharding, reserved_bytes) else "host"


def _on_cpu(sharding: NamedSharding) -> bool:
    return sharding.mesh.devices.flat[0].platform == "cpu"


def _room(sharding: NamedSharding, reserved_bytes: int) -> int:
    """The bytes left for images on the fullest device of the mesh."""
    devices = sharding.mesh.local_devices
    host_share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
    figures = [device.memory_stats() or {} for device in devices]
    free = min(each.get("bytes_limit", host_share) * (1 - HEADROOM) - each.get("bytes_in_use", 0) for each in figures)
    room = np.float32(free - reserved_bytes)  # JAX would cut an integer to 32 bits
    return int(room if sharding.is_fully_addressable else multihost_utils.process_allgather(room).min())
