"""Scoring a model, or an ensemble, on labelled data: every image once, and none that it trained on."""

import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from alexnet_jax.allocator import scratch_kept
from alexnet_jax.config import Input, Preprocessing
from alexnet_jax.console import note, progress
from alexnet_jax.data.dataset import NoSuchSplit, open_evaluation
from alexnet_jax.data.memory import in_memory_split, is_in_memory
from alexnet_jax.data.names import display_name
from alexnet_jax.data.pack import Split
from alexnet_jax.data.sources.listing import some
from alexnet_jax.errors import UserError
from alexnet_jax.inference.classifier import Classifier, load
from alexnet_jax.inference.pictures import batch_for, split_batches
from alexnet_jax.inference.results import CHOSEN, read_results
from alexnet_jax.inference.scores import Scores, score_predictions
from alexnet_jax.store.folder import read_record
from alexnet_jax.store.seen import Seen, is_complete, read_seen, run_of, seen_by_name

type ModelOrPath = Classifier | str | Path


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    unknown_classes: dict[str, int]  # the images left out, by the class that the model lacks
    trained_on_left_out: int
    trained_on_scored: int  # only on request
    training_images_known: bool  # false for a weights file, and across arrays and files, whose digests differ
    chosen_on: str | None  # "val" if some of the images helped to choose the model among its run's checkpoints

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        scores = {name: value for name, value in fields.pop("scores").items() if name not in ("confusions", "classes")}
        return scores | {"not_scored": self.scores.not_scored} | fields

    def __str__(self) -> str:
        remarks = [f"the model trained on {self.trained_on_scored:,} of them"] if self.trained_on_scored else []
        return "; ".join([str(self.scores), *remarks, *([CHOSEN] if self.chosen_on else [])])


def evaluate(
    models: ModelOrPath | Sequence[ModelOrPath],
    data: Any,
    *,
    split: str | None = None,
    ten_crop: bool = False,
    include_trained: bool = False,
    input: Input | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    pack_dir: str | None = None,
) -> Evaluation:
    """Score a model, or the mean probabilities of several, on anything that can be trained on.

    Args:
        data: a path or a name, whose labels are matched by name; or images in memory, labelled by the model's numbers.
        split: by default val, or else test, or else every image. If the data lacks it, the images that the run
            held out under that name. "train" implies `include_trained`.
        include_trained: also score the images that a model trained on.
        input: how to read the data. By default as the run read it, if it is the run's own.
    """
    members = [m if isinstance(m, Classifier) else load(m) for m in _listed(models)]
    classes, place = _common_classes(members), None if is_in_memory(data) else os.fspath(data)
    seen = [read_seen(model.source, place) for model in members]
    opened, lacking = _open(members, data, split, input, pack_dir)
    names, images = opened[0]
    seen = [known or seen_by_name(model.source, images) for known, model in zip(seen, members, strict=True)]

    def among(name: str | None, records: Sequence[Seen] = seen) -> np.ndarray:
        return np.isin(images.digests, np.concatenate([r.get(name or "", images.digests[:0]) for r in records]))

    trained, wanted = among("train"), np.ones(len(images), bool)
    if lacking and not (wanted := among(split)).any():
        raise lacking
    if split == "train":  # not what the run held out of a folder that has no splits
        wanted, include_trained = trained | ~(among("val") | among("test")), True
    labels = match_labels(names, classes)[images.labels]
    if (labels[wanted] < 0).all():
        raise UserError(
            f"None of the classes in {place or 'the data'} ({some(names)}) is one of the model's "
            f"({some(classes)}). Labels are matched by name: rename the classes, or use alexnet predict."
        )
    unknown = Counter(names[label] for label in images.labels[wanted & (labels < 0)])
    wanted &= labels >= 0
    scored = wanted if include_trained else wanted & ~trained
    if not scored.any():
        raise UserError(
            f"The model trained on all {wanted.sum():,} of these images. "
            "Give others, or score them all the same with --include-trained."
        )
    left_out = int((wanted & ~scored).sum())
    unrecorded = [m.source for m, known in zip(members, seen, strict=True) if not is_complete(known, place is None)]
    _note_omissions(unknown, left_out, unrecorded)

    indices = np.flatnonzero(scored)
    size = min(batch_size or batch_for(len(indices)), -(-len(indices) // 16) * 16)
    members_images = list(zip(members, (images for _, images in opened), strict=True))
    with scratch_kept():
        batches = _ensemble_batches(members_images, indices, labels, size, workers, ten_crop)
        scores = score_predictions(batches, classes, len(images.skipped))
    chosen = any(_was_chosen(m) and among("val", [s])[scored].any() for m, s in zip(members, seen, strict=True))
    return Evaluation(
        scores, dict(unknown), left_out, int((scored & trained).sum()), not unrecorded, "val" if chosen else None
    )


def _open(
    models: Sequence[Classifier], data: Any, split: str | None, input: Input | None, pack_dir: str | None
) -> tuple[list[tuple[Sequence[str], Split]], NoSuchSplit | None]:
    """The data's classes and images, as each model takes them.

    If the data lacks `split`, a run may have held it out: then the training images are opened, and the refusal kept.
    """

    @cache
    def open_for(preprocessing: Preprocessing, split: str | None) -> tuple[Sequence[str], Split]:
        resize, levels, classes = preprocessing.resize, preprocessing.levels, models[0].classes
        if is_in_memory(data):
            if split:
                raise UserError("Images in memory have no splits. Leave out split.")
            return classes, in_memory_split(data, resize=resize, classes=len(classes))
        path = os.fspath(data)
        reading = input or _own_input(models[0], path)
        return open_evaluation(path, resize=resize, split=split, pack_dir=pack_dir, input=reading, levels=levels)

    try:
        return [open_for(model.preprocessing, split) for model in models], None
    except NoSuchSplit as refusal:
        if split != "train" and any(run_of(model.source) for model in models):
            with suppress(UserError):
                return [open_for(model.preprocessing, "train") for model in models], refusal
        raise


def match_labels(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each name's index among `classes`, or -1. An ImageNet class also answers to a name that is its alone."""
    shown = Counter(map(display_name, classes))
    index = {display_name(name): i for i, name in enumerate(classes) if shown[display_name(name)] == 1}
    index |= {unicodedata.normalize("NFC", name): i for i, name in enumerate(classes)}  # macOS splits accents off
    return np.array([index.get(unicodedata.normalize("NFC", name), -1) for name in names], np.int32)


def _ensemble_batches(
    members: list[tuple[Classifier, Split]],
    indices: np.ndarray,
    labels: np.ndarray,
    size: int,
    workers: int | None,
    ten_crop: bool,
) -> Iterator[tuple[Any, np.ndarray]]:
    """The logarithms of the mean probabilities, in the first model's order of classes, and the labels."""
    (first, _), *others = members
    orders = [slice(None), *(match_labels(first.classes, model.classes) for model, _ in others)]
    streams = {id(images): split_batches(images, indices, size, workers) for _, images in members}
    with progress("Evaluating", len(indices)) as advance:
        for batches in zip(*streams.values(), strict=True):
            views, log_probs = {key: batch.views for key, batch in zip(streams, batches, strict=True)}, []
            for (model, images), order in zip(members, orders, strict=True):
                forward, weights, placed = model.place(views[id(images)])
                log_probs.append(forward(weights, placed, ten_crop)[:, order])
            rows = batches[0].items
            mean = reduce(jnp.logaddexp, log_probs) - math.log(len(members)) if others else log_probs[0]
            yield mean, np.pad(labels[rows], (0, size - len(rows)), constant_values=-1)
            advance(len(rows))


def _listed(models: ModelOrPath | Sequence[ModelOrPath]) -> Sequence[ModelOrPath]:
    return [models] if isinstance(models, Classifier | str | Path) else models


def _common_classes(models: Sequence[Classifier]) -> list[str]:
    for model in models:
        if not model.named:
            raise UserError(
                f"{model.source or 'The model'} does not name its {len(model.classes):,} classes. "
                "Give --classes FILE, with a name a line in the order of its outputs."
            )
        if sorted(model.classes) != sorted(models[0].classes):
            raise UserError("The models of an ensemble must know the same classes. Evaluate these one at a time.")
    return models[0].classes


def _own_input(model: Classifier, data: str) -> Input:
    if folder := run_of(model.source):
        with suppress(UserError):  # a model opens whatever has become of its config
            config = read_record(folder).config
            if config.data and Path(config.data).resolve() == Path(data).expanduser().resolve():
                return config.input
    return Input()


def _was_chosen(model: Classifier) -> bool:
    """An unfinished run gives its best checkpoint on validation."""
    folder = run_of(model.source)
    return bool(folder and read_results(folder).get("chosen_on", "val"))


def _note_omissions(unknown: Counter[str], trained_on: int, unrecorded: list[Any]) -> None:
    if unknown:
        note(f"Left out {unknown.total():,} images of classes that the model does not know: {some(list(unknown))}.")
    if trained_on:
        note(f"Left out {trained_on:,} images that the model trained on. --include-trained scores them too.")
    for source in filter(None, unrecorded):
        note(f"The record of what {source} has trained on is incomplete, so some of its training images may be scored.")
