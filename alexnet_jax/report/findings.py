"""What the page shows of a model: its filters, its dead units, and what it makes of held-out images."""

import base64
import io
from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image

from alexnet_jax.report.probe import Sample

CARDS, QUERIES, NEIGHBOURS, PAIRS = 12, 5, 6, 15
THUMBNAIL = 160  # pixels

type Confusions = Counter[tuple[int, int]]  # images, by true and predicted class


@dataclass(frozen=True)
class Card:
    source: str
    file: str
    label: int
    top: list[tuple[int, float]]  # the likeliest classes, and their probabilities


@dataclass(frozen=True)
class Units:
    layer: str
    count: int
    dead: int
    active: float  # the share of all outputs


def data_uri(pixels: np.ndarray) -> str:
    """Small images stay exact, since the page enlarges them."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    kind = "png" if len(pixels) <= 64 else "jpeg"
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def filters(kernel: np.ndarray) -> list[str]:
    """Each filter of a (size, size, 3, filters) kernel as a picture, scaled on its own, with zero as middle grey."""
    scaled = kernel / np.abs(kernel).max((0, 1, 2)).clip(1e-30)
    return [data_uri(each) for each in np.moveaxis(127.5 * (scaled + 1), -1, 0).round().astype(np.uint8)]


def units(samples: list[Sample]) -> list[Units]:
    layers = {name: np.concatenate([sample.activity[name] for sample in samples]) for name in samples[0].activity}
    return [Units(name, x.shape[1], int((~x.any(0)).sum()), float(x.mean())) for name, x in layers.items()]


def picture(sample: Sample, row: int) -> Card:
    top = list(zip(sample.top[row].tolist(), sample.probabilities[row].tolist(), strict=True))
    return Card(data_uri(sample.pixels(row)), sample.split.name(sample.indices[row]), int(sample.labels[row]), top)


def examples(held: Sample) -> list[Card]:
    """The sample is in random order."""
    return [picture(held, row) for row in range(min(CARDS, len(held)))]


def mistakes(held: Sample) -> list[Card]:
    wrong = np.flatnonzero(held.top[:, 0] != held.labels)
    surest = wrong[np.argsort(-held.probabilities[wrong, 0], kind="stable")]
    return [picture(held, row) for row in surest[:CARDS]]


def neighbours(held: Sample, train: Sample) -> list[list[Card]]:
    """Rows of a held-out image and the training images nearest it. Each class gets one before any gets two."""
    firsts = np.unique(held.labels, return_index=True)[1]
    queries = np.argsort(~np.isin(np.arange(len(held)), firsts), kind="stable")[:QUERIES].tolist()
    nearest = [np.square(train.features - held.features[query]).sum(1).argsort()[:NEIGHBOURS] for query in queries]
    return [
        [picture(held, query), *(picture(train, row) for row in rows)]
        for query, rows in zip(queries, nearest, strict=True)
    ]


def confusions(counted: list[list[int]] | None, held: Sample | None) -> Confusions:
    """Over the whole split if the run has counted them, else over the sample."""
    if counted or not held:
        return Counter({(true, predicted): count for true, predicted, count in counted or []})
    return Counter(zip(held.labels.tolist(), held.top[:, 0].tolist(), strict=True))


def class_sizes(counts: Confusions) -> Counter[int]:
    return Counter(true for true, _ in counts.elements())


def confused_pairs(counts: Confusions) -> list[tuple[int, int, int]]:
    return [(true, predicted, n) for (true, predicted), n in counts.most_common() if true != predicted][:PAIRS]
