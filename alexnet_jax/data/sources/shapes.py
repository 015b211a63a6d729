"""Ten textured shapes, drawn on the spot: a real task that needs no download."""

from collections.abc import Callable
from typing import Any

import numpy as np

from alexnet_jax.data.sources.listing import Example, File, Listing

SIDE = 32
COUNTS = {"train": 6000, "val": 1000}

type Outline = Callable[[Any, Any], Any]  # NumPy's own overloads, nested, take mypy minutes
both: Outline = np.maximum
either: Outline = np.minimum
length: Outline = np.hypot

# Each is negative inside its shape, which fills about the unit circle and is its own mirror image.
OUTLINES: dict[str, Outline] = {
    "bars": lambda x, y: both(abs(abs(y) - 0.55) - 0.24, abs(x) - 0.9),
    "cross": lambda x, y: both(abs(abs(x) - abs(y)) * 0.7 - 0.22, length(x, y) - 1.1),
    "disc": lambda x, y: length(x, y) - 0.9,
    "frame": lambda x, y: abs(both(abs(x), abs(y)) - 0.7) - 0.18,
    "hourglass": lambda x, y: both((abs(x) - 0.8 * abs(y)) * 0.8 - 0.08, abs(y) - 0.9),
    "moon": lambda x, y: both(length(x, y) - 1, 0.8 - length(x, y + 0.5)),
    "plus": lambda x, y: both(either(abs(x), abs(y)) - 0.24, both(abs(x), abs(y)) - 1),
    "ring": lambda x, y: abs(length(x, y) - 0.76) - 0.2,
    "square": lambda x, y: both(abs(x), abs(y)) - 0.82,
    "triangle": lambda x, y: both(0.87 * abs(x) - 0.5 * y - 0.5, y - 0.75),
}


def shapes() -> Listing:
    rng = np.random.default_rng(0)
    return {
        split: [
            Example(File(f"{split}/{name}/{i:04d}", image.view), name)
            for name in OUTLINES
            for i, image in enumerate(draw(name, count // len(OUTLINES), rng))
        ]
        for split, count in COUNTS.items()
    }


def draw(name: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """uint8 (count, 32, 32, 3): one shape, in random places, sizes, tilts, colours and stripes."""

    def uniform(low: float, high: float, channels: int = 1) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1, channels)).astype(np.float32)

    def stripes(low: float, high: float) -> np.ndarray:
        waves = np.sin(uniform(-1.5, 1.5) * column + uniform(-1.5, 1.5) * row + uniform(0, 2 * np.pi))
        return uniform(low, high, 3) + uniform(-0.12, 0.12, 3) * waves

    row, column = np.indices((SIDE, SIDE, 1), np.float32)[:2] - (SIDE - 1) / 2
    radius, tilt = uniform(8, 12), uniform(-0.25, 0.25)
    x, y = (column - uniform(-4, 4)) / radius, (row - uniform(-4, 4)) / radius
    distance = OUTLINES[name](x * np.cos(tilt) - y * np.sin(tilt), x * np.sin(tilt) + y * np.cos(tilt))
    inside = np.clip(0.5 - distance * radius, 0, 1)  # an edge one pixel soft
    image = inside * stripes(0.45, 0.95) + (1 - inside) * stripes(0.05, 0.45)
    image += 0.03 * rng.standard_normal(image.shape, np.float32)
    return (image.clip(0, 1) * 255).round().astype(np.uint8)
