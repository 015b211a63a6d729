"""Scoring a model, or an ensemble, on labelled data: every image once."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from alexnet_jax.allocator import scratch_kept
from alexnet_jax.console import note, progress
from alexnet_jax.data.dataset import Split, open_evaluation
from alexnet_jax.data.loader import evaluation_batches
from alexnet_jax.data.names import display_name
from alexnet_jax.errors import UserError
from alexnet_jax.inference.classifier import Classifier, batch_for
from alexnet_jax.inference.scores import Scores, averaged_over_crops, score


def evaluate(
    models: Sequence[Classifier],
    data: str,
    *,
    split: str | None = None,
    ten_crop: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
    pack_dir: str | None = None,
) -> tuple[Scores, dict[str, int]]:
    """The scores of the models' mean probabilities, and the images left out for each class that they lack."""
    classes = tuple(models[0].classes)
    if any(sorted(model.classes) != sorted(classes) for model in models):
        raise UserError("The models of an ensemble must know the same classes. Evaluate these one at a time.")
    total = np.zeros(())
    for model in models:
        names, images = open_evaluation(data, resize=model.preprocessing.resize, split=split, pack_dir=pack_dir)
        labels = match_labels(names, classes)[images.labels]
        if (labels < 0).all():
            raise UserError(
                f"None of the classes in {data} ({_some(names)}) is one of the model's ({_some(classes)}). "
                "Labels are matched by name: rename the classes, or use alexnet predict."
            )
        chances = chances_of(model, images, ten_crop, batch_size, workers)
        total = total + chances[:, match_labels(classes, model.classes)]
    unknown = Counter(names[label] for label in images.labels[labels < 0])
    if unknown:
        note(f"Left out {unknown.total():,} images of classes that the model does not know: {_some(list(unknown))}.")
    known = labels >= 0
    return score(total[known] / len(models), labels[known], classes, len(images.skipped)), dict(unknown)


def match_labels(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each name's index among `classes`, or -1. An ImageNet class also answers to a name that is its alone."""
    shown = Counter(map(display_name, classes))
    index = {display_name(name): i for i, name in enumerate(classes) if shown[display_name(name)] == 1}
    index |= {unicodedata.normalize("NFC", name): i for i, name in enumerate(classes)}  # macOS splits accents off
    return np.array([index.get(unicodedata.normalize("NFC", name), -1) for name in names])


def chances_of(
    model: Classifier, images: Split, ten_crop: bool, batch_size: int | None, workers: int | None
) -> np.ndarray:
    batch_size = min(batch_size or batch_for(len(images)), -(-len(images) // 16) * 16)
    batches = evaluation_batches(images, batch_size=batch_size, workers=workers)
    with progress("Evaluating", len(images)) as advance, scratch_kept():

        def views() -> Iterator[np.ndarray]:
            for batch, _ in batches:
                yield batch
                advance(len(batch))

        return averaged_over_crops(model.run, model.network, views(), ten_crop)[: len(images)]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", …" if len(names) > 8 else "")
