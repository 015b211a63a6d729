"""The crops that the host cuts from training images. `draws` are an example's own random numbers, 0 to 1."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from alexnet_jax.data.images import centre, resized_sides

TRIES, AREAS, RATIOS = 10, (0.08, 1.0), (3 / 4, 4 / 3)  # of a random resized crop


def center_crop(image: np.ndarray, resize: int, size: int, draws: Sequence[float]) -> np.ndarray:
    height, width = resized_sides(image.shape[:2], resize)
    top, left = centre(height, size), centre(width, size)
    return _scaled(image, height, width)[top : top + size, left : left + size]


def random_crop(image: np.ndarray, resize: int, size: int, draws: Sequence[float]) -> np.ndarray:
    height, width = resized_sides(image.shape[:2], resize)
    top, left = int(draws[0] * (height - size + 1)), int(draws[1] * (width - size + 1))
    return _scaled(image, height, width)[top : top + size, left : left + size]


def resized_crop(image: np.ndarray, resize: int, size: int, draws: Sequence[float]) -> np.ndarray:
    top, left, height, width = resized_box(image.shape[0], image.shape[1], draws)
    return _scaled(image[top : top + height, left : left + width], size, size)


# By name: the crop, and how many random numbers it takes.
CROPS: dict[str, tuple[Callable[[np.ndarray, int, int, Sequence[float]], np.ndarray], int]] = {
    "center": (center_crop, 0),
    "random": (random_crop, 2),
    "resized": (resized_crop, 2 + 2 * TRIES),
}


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


def _scaled(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """With OpenCV, because Pillow would take twice as long as decoding the image did."""
    if image.shape[:2] == (height, width):
        return image
    import cv2  # late: many runs never get here

    skips_pixels = image.shape[0] > 2 * height or image.shape[1] > 2 * width
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if skips_pixels else cv2.INTER_LINEAR)
