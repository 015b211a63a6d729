"""Where training crops lie, and how the host cuts them. A device cuts the same boxes, in feed/cutting.py."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from alexnet_jax.errors import UserError

TRIES, AREAS, RATIOS = 10, (0.08, 1.0), (3 / 4, 4 / 3)  # of a random resized crop
BILINEAR_UP_TO = 2  # shrinking by more than this would skip pixels, so areas are averaged


class Box(NamedTuple):
    """A part of an image, the size that it is scaled to, and the crop's corner in that. Numbers, or arrays of them."""

    top: Any
    left: Any
    height: Any
    width: Any
    scaled_height: Any
    scaled_width: Any
    crop_top: Any
    crop_left: Any


@dataclass(frozen=True)
class Crop:
    kind: Literal["random", "center", "resized"]  # resized: torchvision's RandomResizedCrop
    size: int
    resize: int  # the short side that an image is scaled to before a random or central crop

    def __post_init__(self) -> None:
        if self.kind != "resized" and self.size > self.resize:
            raise UserError(f"Crops of {self.size} pixels do not fit in images of {self.resize}. Raise --input.resize.")

    @property
    def draws(self) -> int:
        """How many random numbers a crop takes."""
        return {"center": 0, "random": 2, "resized": 2 + 2 * TRIES}[self.kind]

    def boxes(self, heights: np.ndarray, widths: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """A `Box` for each of n images, as int32 (n, 8). `draws` is (n, self.draws), from 0 to 1."""
        sides = np.array([heights, widths], np.int64)
        boxes = np.zeros((8, len(heights)), np.int32)
        if self.kind == "resized":
            boxes[:2], boxes[2:4] = _random_parts(sides, draws)
            boxes[4:6] = self.size
        else:
            boxes[2:4], boxes[4:6] = sides, self._scaled(sides)
            margins = boxes[4:6] - self.size
            boxes[6:] = np.rint(margins / 2) if self.kind == "center" else draws.T * (margins + 1)
        return boxes.T

    def taps(self, heights: np.ndarray, widths: np.ndarray) -> int:
        """The most pixels along one axis that go into a pixel of these images' crops: 1 if none is scaled."""
        sides = np.array([heights, widths], np.int64)
        if self.kind == "resized":
            shrinking = np.minimum(sides, (sides[::-1] + 0.5) * RATIOS[1] + 0.5).max() / self.size
        elif (sides.min(axis=0) == self.resize).all():
            return 1
        else:
            shrinking = (sides / self._scaled(sides)).max()
        return 2 if shrinking <= BILINEAR_UP_TO else math.ceil(shrinking) + 1

    def cut(self, image: np.ndarray, box: list[int]) -> np.ndarray:
        """uint8 (size, size, 3). OpenCV scales, because Pillow would take twice as long as decoding the image did."""
        top, left, height, width, scaled_height, scaled_width, crop_top, crop_left = box
        image = image[top : top + height, left : left + width]
        if (height, width) != (scaled_height, scaled_width):
            import cv2  # late: many runs never get here

            method = cv2.INTER_AREA if averages_areas(Box(*box)) else cv2.INTER_LINEAR
            image = cv2.resize(image, (scaled_width, scaled_height), interpolation=method)
        return image[crop_top : crop_top + self.size, crop_left : crop_left + self.size]

    def _scaled(self, sides: np.ndarray) -> np.ndarray:
        return self.resize * sides // sides.min(axis=0)


def averages_areas(box: Box) -> Any:
    return (box.height > BILINEAR_UP_TO * box.scaled_height) | (box.width > BILINEAR_UP_TO * box.scaled_width)


def _random_parts(sides: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Corners and sides, each (2, n), distributed as those of torchvision's RandomResizedCrop."""
    parts = np.minimum(sides, np.rint([sides[1] / RATIOS[0], sides[0] * RATIOS[1]]))  # central, where every try fails
    left = np.arange(len(draws))  # the images that have no part yet
    for i in range(2, 2 + 2 * TRIES, 2):
        area = sides[0, left] * sides[1, left] * (AREAS[0] + draws[left, i] * (AREAS[1] - AREAS[0]))
        ratio = RATIOS[0] * (RATIOS[1] / RATIOS[0]) ** draws[left, i + 1]
        tried = np.rint(np.sqrt([area / ratio, area * ratio]))
        fits = ((tried > 0) & (tried <= sides[:, left])).all(axis=0)
        parts[:, left[fits]] = tried[:, fits]
        left = left[~fits]
        if not len(left):
            break
    corners = draws[:, :2].T * (sides - parts + 1)
    corners[:, left] = (sides - parts)[:, left] // 2
    return corners, parts
