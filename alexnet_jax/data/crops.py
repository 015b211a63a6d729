"""The crops that the host cuts. Each takes an image and that example's own random numbers, from 0 to 1."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from alexnet_jax.data.images import centre

TRIES = 10
AREAS, RATIOS = (0.08, 1.0), (3 / 4, 4 / 3)


def center_crop(image: np.ndarray, size: int, draws: Sequence[float]) -> np.ndarray:
    top, left = centre(image.shape[0], size), centre(image.shape[1], size)
    return image[top : top + size, left : left + size]


def random_crop(image: np.ndarray, size: int, draws: Sequence[float]) -> np.ndarray:
    top, left = int(draws[0] * (image.shape[0] - size + 1)), int(draws[1] * (image.shape[1] - size + 1))
    return image[top : top + size, left : left + size]


def resized_box(height: int, width: int, draws: Sequence[float]) -> tuple[int, int, int, int]:
    """Top, left, height and width, distributed as those of torchvision's RandomResizedCrop."""
    for i in range(2, 2 + 2 * TRIES, 2):
        area = height * width * (AREAS[0] + draws[i] * (AREAS[1] - AREAS[0]))
        ratio = RATIOS[0] * (RATIOS[1] / RATIOS[0]) ** draws[i + 1]
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w
    h, w = min(height, round(width / RATIOS[0])), min(width, round(height * RATIOS[1]))
    return (height - h) // 2, (width - w) // 2, h, w


def resized_crop(image: np.ndarray, size: int, draws: Sequence[float]) -> np.ndarray:
    top, left, height, width = resized_box(image.shape[0], image.shape[1], draws)
    box = Image.fromarray(image[top : top + height, left : left + width])
    return np.asarray(box.resize((size, size), Image.Resampling.BILINEAR))


# By name: the crop, and how many random numbers it takes.
CROPS: dict[str, tuple[Callable[[np.ndarray, int, Sequence[float]], np.ndarray], int]] = {
    "center": (center_crop, 0),
    "random": (random_crop, 2),
    "resized": (resized_crop, 2 + 2 * TRIES),
}
