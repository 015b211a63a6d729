"""The tables that every export is tried on, and the manual's snippets with the pictures that they are tried on."""

import re
from pathlib import Path

import jax
import numpy as np
from PIL import ExifTags, Image

from alexnet_jax.model.layers import BatchNorm, Conv, Dense, Dropout, Pool, ReLU, Root
from alexnet_jax.model.variants import VARIANTS, Variant
from tests.steps import forward

UNUSUAL = Variant(
    12,
    (
        (Conv(4, 3, padding=(2, 0)), BatchNorm(), ReLU(), BatchNorm(), Dropout(0.1), Root()),
        (Conv(6, 2), Pool(3, 2, padding=1), ReLU(), ReLU()),
    ),
    (BatchNorm(), Dense(8), ReLU(), Dense(8), ReLU(), Dense(8), ReLU()),
)
CASES = {name: {"variant": name} for name in VARIANTS} | {
    "averaged_up": {"variant": "torchvision", "image_size": 127, "head": "linear", "activation": "tanh"},
    "averaged_down": {"variant": "torchvision", "image_size": 300, "head": "bottleneck"},
    "even_kernels": {"variant": "small", "kernels": (4, 2, 3, 3, 1), "pooling": "plain", "towers": 2},
    "unusual": {"variant": UNUSUAL, "filters": None, "loss": "logistic"},
}


def inputs_and_logits(trained, case=""):
    """Three inputs in PyTorch's order of axes, and our logits."""
    scale = 1 if case == "averaged_up" else 60  # LRN hardly acts on small values, nor tanh on large ones
    x = np.random.default_rng(0).normal(0, scale, (3, *trained.network.nodes[0].input)).astype(np.float32)
    logits = jax.jit(forward, static_argnums=0)(trained.network, trained.params, trained.stats, x)
    return x.transpose(0, 3, 1, 2), np.asarray(logits)


def snippet(heading):
    """The code under a heading of docs/weights.md."""
    page = (Path(__file__).parents[2] / "docs/weights.md").read_text()
    return re.search(r"```python\n(.*?)```", page.partition(f"### {heading}\n")[2], re.DOTALL)[1]


def write_pictures(folder, sides=(31, 22)):
    """Turned and transparent in every way, and grey. Each lies in a folder of its own, under the snippets' name."""
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 4), np.uint8)
    clear = Image.fromarray(pixels).resize(sides, Image.Resampling.NEAREST)
    pictures = [(clear, "PNG", {}), (clear.convert("LA"), "PNG", {}), (clear.convert("L"), "JPEG", {})]
    pictures.append((clear.convert("RGB").quantize(4), "GIF", {"transparency": 1}))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        pictures.append((clear.convert("RGB"), "JPEG", {"exif": exif}))
    pictures.append((clear, "PNG", {"exif": exif}))
    paths = [folder / f"picture {i:02}" / "photo.jpg" for i in range(len(pictures))]
    for path, (image, kind, options) in zip(paths, pictures, strict=True):
        path.parent.mkdir()
        image.save(path, kind, **options)
    return paths
