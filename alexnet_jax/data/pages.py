"""How decoded images lie in a device's memory: end to end, in pages small enough for 32-bit offsets."""

import math
from dataclasses import dataclass

import numpy as np

from alexnet_jax.data.order import choose_stripes, held_stripes

PAGE_BYTES = 2**26  # a page is also what the host decodes and sends at once
SLACK = 1.02  # for the ends of pages, and for stripes that happen to get larger images
USUAL_ASPECT = 4 / 3  # of photos


@dataclass(frozen=True)
class Paging:
    """An image lies whole on the page where it starts, so a page is longer than the stride between pages."""

    pages: int
    stride: int
    page_bytes: int

    @staticmethod
    def of(total_bytes: int, largest_image: int) -> "Paging":
        pages = math.ceil(total_bytes / PAGE_BYTES)
        stride = math.ceil(total_bytes / pages)
        return Paging(pages, stride, min(total_bytes, stride + largest_image))

    def locate(self, image_bytes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The page and the offset of each image."""
        return np.divmod(np.cumsum(image_bytes) - image_bytes, self.stride)


def bytes_on_each_device(total_bytes: float, stripes: int, shards: int) -> int:
    """About how much of so many decoded bytes a device holds, when a batch is cut into `shards`."""
    held = max(len(held_stripes(stripes, shard, shards)) for shard in range(shards))
    return math.ceil(total_bytes * held / stripes * SLACK)


def planned_bytes(count: int, *, resize: int, devices: int, batch: int, aspect: float = USUAL_ASPECT) -> int:
    """The bytes on each device for `count` images that are not at hand. `devices` counts a batch's shards."""
    return bytes_on_each_device(count * 3 * resize**2 * aspect, choose_stripes(count, batch), devices)
