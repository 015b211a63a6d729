"""What may be wrong with a data set: copies, one picture under two labels, tiny classes and likely wrong labels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_jax.config import TORCHVISION_PREPROCESSING, Input
from alexnet_jax.console import note, progress
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.copies import copy_groups
from alexnet_jax.data.dataset import open_dataset
from alexnet_jax.data.pack import Split
from alexnet_jax.data.sources.listing import some
from alexnet_jax.errors import UserError
from alexnet_jax.inference.pictures import batch_for, view_batches
from alexnet_jax.inference.suspects import CHUNK, FeatureExtractor, doubts
from alexnet_jax.model.trained import Trained
from alexnet_jax.store.features import FeatureCache
from alexnet_jax.store.models import read_model
from alexnet_jax.store.seen import read_seen

TINY = 10  # a class with fewer different pictures has none to spare for validation
LISTED = 10  # findings of each kind, in the summary


@dataclass(frozen=True, slots=True)
class Photo:
    split: Split = field(repr=False)
    index: int
    label: str

    @property
    def file(self) -> str:
        """Its name within the data."""
        return self.split.name(self.index)

    def view(self) -> np.ndarray:
        return self.split.view(self.index)


@dataclass(frozen=True)
class Check:
    classes: dict[str, int]  # images, copies included
    tiny_classes: list[str]
    duplicates: list[list[Photo]]  # groups of copies and near-copies
    suspects: list[tuple[Photo, str]]  # each with the class that it looks like, the likeliest first
    labels_checked: bool
    unreadable: list[str]

    @property
    def conflicts(self) -> list[list[Photo]]:
        """The groups that have more than one label."""
        return [group for group in self.duplicates if len({photo.label for photo in group}) > 1]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "duplicates": [[photo.file for photo in group] for group in self.duplicates],
            "conflicts": [[photo.file for photo in group] for group in self.conflicts],
            "suspects": [{"file": p.file, "label": p.label, "suggested": other} for p, other in self.suspects],
        }

    def summary(self) -> list[str]:
        def listed(title: str, entries: list[str]) -> list[str]:
            more = [f"  and {len(entries) - LISTED:,} more"] if len(entries) > LISTED else []
            return [f"{title}: {len(entries):,}", *(f"  {entry}" for entry in entries[:LISTED]), *more]

        suspects = [f"{photo.file}: labelled {photo.label}, looks like {other}" for photo, other in self.suspects]
        sizes = sorted(self.classes.values())
        return [
            f"{sum(sizes):,} images in {len(self.classes):,} classes, of {sizes[0]:,} to {sizes[-1]:,} each.",
            *listed(f"Tiny classes (under {TINY} pictures)", [f"{c} ({self.classes[c]})" for c in self.tiny_classes]),
            *listed("Unreadable files", self.unreadable),
            *listed("Pictures with copies or near-copies", [some([p.file for p in g]) for g in self.duplicates]),
            *listed("Pictures under two labels", [some([f"{p.file} ({p.label})" for p in g]) for g in self.conflicts]),
            *(listed("Labels in doubt, the likeliest to be wrong first", suspects) if self.labels_checked else []),
            *["Look before you relabel: many of these are only hard pictures."] * bool(suspects),
        ]


def check(
    data: str | Path, model: str | Path | None = None, *, input: Input | None = None, pack_dir: str | None = None
) -> Check:
    """Look for faults in every split of anything that can be trained on. No file of the data is changed.

    Labels are judged by the convolutions of `model`, by default torchvision's. Its own classes do not matter.
    """
    try:
        trained = read_model(model or "torchvision")
    except UserError as error:
        if model:
            raise
        trained = None
        note(f"Labels are not checked, for want of a --model. {error}")
    preprocessing = trained.preprocessing if trained else TORCHVISION_PREPROCESSING
    dataset = open_dataset(str(data), input or Input(), resize=preprocessing.resize, pack_dir=pack_dir)
    if model and np.isin(dataset.splits["train"].digests, read_seen(model).get("train", [])).any():
        note(f"{model} trained on these images, and may have learnt their wrong labels. Another model finds more.")
    return check_dataset(dataset, trained)


def check_dataset(dataset: Dataset, trained: Trained | None) -> Check:
    """As `check`, of data that is open at the size that `trained` takes."""
    splits = dataset.with_copies or dataset.splits
    places = [(name, index) for name, split in splits.items() for index in range(len(split))]
    photos = {(name, i): Photo(splits[name], i, dataset.classes[splits[name].labels[i]]) for name, i in places}
    groups = [sorted((photos[place] for place in group), key=lambda p: p.file) for group in copy_groups(splits)]
    # A copy would confirm its original's label, so one picture stands for all of a group that share a label.
    stand_in: dict[Photo, Photo] = {}
    for group in groups:
        firsts = {photo.label: photo for photo in reversed(group)}
        stand_in |= {photo: firsts[photo.label] for photo in group}
    distinct = sorted((p for p in photos.values() if stand_in.get(p, p) is p), key=lambda p: p.file)
    verdicts = _verdicts(distinct, dataset, trained) if trained else {}
    doubted = [(photo, *verdicts[s]) for photo in photos.values() if (s := stand_in.get(photo, photo)) in verdicts]
    sizes, distinct_sizes = (Counter(photo.label for photo in each) for each in (photos.values(), distinct))
    return Check(
        classes={name: sizes[name] for name in dataset.classes},
        tiny_classes=[name for name in dataset.classes if distinct_sizes[name] < TINY],
        duplicates=sorted(groups, key=lambda group: group[0].file),
        suspects=[(photo, other) for photo, other, _ in sorted(doubted, key=lambda row: -row[2])],
        labels_checked=trained is not None,
        unreadable=[name for split in splits.values() for name in split.skipped],
    )


def _verdicts(photos: list[Photo], dataset: Dataset, trained: Trained) -> dict[Photo, tuple[str, float]]:
    """For each photo that looks like another class: that class, and the doubt."""
    numbers, extractor = {name: number for number, name in enumerate(dataset.classes)}, FeatureExtractor(trained)
    labels = np.array([numbers[photo.label] for photo in photos])
    with progress("Checking labels", len(photos)) as advance:

        def computed(indices: np.ndarray) -> Iterator[np.ndarray]:
            for rows in extractor(view_batches([photos[i] for i in indices], Photo.view, batch_for(len(indices)))):
                advance(len(rows))
                yield rows

        def cached(indices: np.ndarray) -> Iterator[np.ndarray]:
            return (table[part] for part in np.array_split(indices, 1 + len(indices) // CHUNK))

        if cache := FeatureCache.of(dataset, "labels", trained.network, len(photos) * extractor.bytes_each):
            rows = np.array([photo.split.rows[photo.index] for photo in photos])
            table = cache.get(rows, trained, extractor.settings, lambda new: np.concatenate(list(computed(new))))
        suggested, doubt = doubts(cached if cache else computed, labels)
    return {photos[i]: (dataset.classes[suggested[i]], doubt[i]) for i in np.flatnonzero(suggested != labels)}
