"""DATA as the trainer and the evaluator see it: classes and splits, packed on first use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_jax.config import Input, flag
from alexnet_jax.console import note
from alexnet_jax.data.cache import packs_folder
from alexnet_jax.data.contents import Dataset, check_readable, from_pack, own_part, readable
from alexnet_jax.data.depth import Levels
from alexnet_jax.data.encoding import Encoder
from alexnet_jax.data.pack import (
    MANIFEST,
    Manifest,
    Split,
    as_levels,
    is_draft,
    open_split,
    read_manifest,
    read_origin,
    stem,
)
from alexnet_jax.data.packing import pack_scored, pack_training
from alexnet_jax.data.shelf import Shelf, place
from alexnet_jax.data.sources.listing import CHOICE_FIELDS, Reading, Source, some
from alexnet_jax.data.sources.locate import locate
from alexnet_jax.data.splitting import SPLITS, Rule
from alexnet_jax.errors import UserError

DEFAULT_INPUT = Input()


class NoSuchSplit(UserError):
    pass


def open_dataset(data: str, input: Input, *, resize: int, pack_dir: str | None = None) -> Dataset:
    """The data to train on. Its validation and test splits hold no copy of a training image."""
    if folder := _as_pack(data):
        manifest = _training_manifest(folder, input)
        dataset = readable(from_pack(folder, manifest, resize), manifest)
        if input.encoding != "auto" and not _is_encoded(dataset, manifest, input.encoding):
            raise UserError(
                f"The pack {folder} was made with --input.encoding {manifest['encoding']}, not {input.encoding}. "
                "Give the original data to pack it another way."
            )
        return dataset
    return _from_source(Shelf(locate(data, input), resize, pack_dir), input)


def reopen_dataset(
    data: str,
    input: Input,
    *,
    resize: int,
    pack_dir: str | None,
    fingerprint: str,
    classes: Sequence[str] | None = None,
    trained_on: str | None = None,
) -> Dataset:
    """A run's own images and splits: from its pack if that is still there, else from `data` if that still has them.

    `classes` are the run's, and `trained_on` is DATA as the run recorded it. If `data` is another source than that,
    it must hold the same images. A validation split that was given apart must be given again.
    """

    def own(folder: Path, manifest: Manifest) -> Dataset | None:
        for keep_copies in (False, True):  # runs of format 1 score them
            if (dataset := from_pack(folder, manifest, resize, keep_copies)).fingerprint == own_part(fingerprint):
                return dataset
        return None

    def refusal(found: Sequence[str], pack: Path | None = None) -> UserError:
        added, lost = sorted({*found} - {*(classes or found)}), sorted({*(classes or found)} - {*found})
        causes = [f"{what}: {some(names)}" for what, names in (("new classes", added), ("no class", lost)) if names]
        cause = f"it has {', and '.join(causes)}" if causes else "images have been added, removed, moved or changed"
        if not pack:
            cause += ", or an earlier release began the run and read this source differently"
        advice = f"the run's pack {pack}" if pack else "the run's own images or its pack"
        return UserError(
            f"The run was trained on other images than {data} holds: {cause}. "
            f"Give {advice} as --data, or start a new run with another --out."
        )

    if folder := _as_pack(data):
        manifest = _training_manifest(folder, input)
        if dataset := own(folder, manifest):
            return dataset
        raise refusal(manifest["classes"])

    source: Source | UserError
    try:
        source = locate(data, input)
    except UserError as error:
        source = error
    elsewhere = None
    for folder, manifest in _training_packs(pack_dir, resize, getattr(source, "stamp", None), classes):
        with suppress(UserError):
            if (dataset := own(folder, manifest)) and _is_encoded(dataset, manifest, input.encoding):
                origin = read_origin(folder)
                made_from_it = (
                    origin.source == place(data) if origin else folder.name.startswith(stem(place(data), resize))
                )
                if isinstance(source, UserError):
                    note(f"{data} cannot be read, so the images come from the run's own pack, {folder}.")
                elif not (place(trained_on) == place(data) if trained_on else made_from_it):
                    elsewhere = folder
                    continue
                elif not origin or origin.stamp != source.stamp:
                    changed = "has changed" if origin else "may have changed"
                    note(
                        f"{data} {changed} since the run began. The images come from the run's own pack, {folder}. "
                        "To train on the changes, choose another --out."
                    )
                return dataset
    if isinstance(source, UserError):
        raise UserError(f"The run's pack is gone, and so is its data. {source}")

    def checked_reading(source: Source = source) -> Reading:
        """Other classes are refused before anything is packed."""
        reading = source.list()
        found = sorted({example.label for example in reading.splits.get("train", [])})
        if classes and found != list(classes):
            raise refusal(found, elsewhere)
        return reading

    shelf = Shelf(replace(source, list=checked_reading), resize, pack_dir)
    for as_format_1 in (False, True):
        packed = _from_source(shelf, input, as_format_1, limited=False)
        manifest = read_manifest(folder := Path(packed.path or ""))
        if dataset := own(folder, manifest):
            return dataset
        if not manifest["levels"] and not manifest["regrouped"]:  # so format 1 gave the same
            break
    raise refusal(packed.classes, elsewhere)


def open_evaluation(
    data: str,
    *,
    resize: int,
    split: str | None = None,
    pack_dir: str | None = None,
    input: Input = DEFAULT_INPUT,
    levels: Levels | None = None,
) -> tuple[tuple[str, ...], Split]:
    """The images to score and the classes among them: `split`, else val, else test, else every image.

    `levels` are the model's. No image is left out as a copy: that depends on what the model was trained on.
    """

    def scored(folder: Path, manifest: Manifest, name: str) -> tuple[tuple[str, ...], Split] | None:
        images = open_split(folder, manifest, name, resize)
        if as_levels(manifest.get("levels")) != as_levels(levels) and not np.isnan(images.rows["range"]).all():
            return None
        check_readable([images], f"{name} " if name != "train" else "", manifest)
        present, labels = np.unique(images.labels, return_inverse=True)
        return tuple(manifest["classes"][label] for label in present), replace(images, labels=labels.astype(np.int32))

    if folder := _as_pack(data):
        manifest = read_manifest(folder)
        _check_choices(folder, manifest, input)
        exact = [name for name in manifest["splits"] if name != "train" or "colour" not in manifest]
        if not exact:
            raise UserError(f"The pack {data} has only training copies. Give the original data to score it.")
        if found := scored(folder, manifest, _choose(split, exact)):
            return found
        raise UserError(f"The pack {data} has another black and white than the model. Give the original data.")

    def open_pack(folder: Path, manifest: Manifest) -> tuple[tuple[str, ...], Split] | None:
        name = _choose(split, manifest["source_splits"])
        return scored(folder, manifest, name) if name in manifest["as_in_source"] else None

    def build() -> None:
        reading = shelf.source.list()
        pack_scored(shelf, reading, _choose(split, list(reading.splits)), levels)

    shelf = Shelf(locate(data, input), resize, pack_dir)
    return shelf.open(open_pack, build)


def open_validation(data: str, dataset: Dataset, input: Input, *, resize: int, pack_dir: str | None = None) -> Split:
    """A source's images (val, else test, else all), labelled by `dataset.classes`, for `Dataset.with_validation`.

    `input` is the training data's. Those of its flags that this source cannot use are dropped.
    """
    try:
        classes, split = open_evaluation(data, resize=resize, pack_dir=pack_dir, input=input, levels=dataset.levels)
    except UserError as refusal:
        given = [name for name in CHOICE_FIELDS if getattr(input, name) is not None]
        unusable: dict[str, Any] = {name: None for name in given if flag(f"input.{name}") in str(refusal)}
        if not unusable:
            raise
        return open_validation(data, dataset, replace(input, **unusable), resize=resize, pack_dir=pack_dir)
    numbers = {name: number for number, name in enumerate(dataset.classes)}
    labels = np.array([numbers.get(name, -1) for name in classes], np.int32)[split.labels]
    if unknown := some(name for name in classes if name not in numbers):
        if (labels < 0).all():
            raise UserError(f"{data} has the classes {unknown}, and the training data has {some(dataset.classes)}.")
        note(f"Left out {(labels < 0).sum():,} images of {data}, of classes that have no training images: {unknown}.")
    return replace(split, labels=labels).subset(labels >= 0)


def _from_source(shelf: Shelf, input: Input, as_format_1: bool = False, limited: bool = True) -> Dataset:
    rule = Rule.of(input)

    def open_pack(folder: Path, manifest: Manifest) -> Dataset | None:
        splits = manifest["source_splits"]
        if manifest.get("as_format_1") != as_format_1:  # or it is only for scoring
            return None
        if Rule(**manifest["rule"]).given(splits) != rule.given(splits):
            return None
        dataset = from_pack(folder, manifest, shelf.resize)
        if not _is_encoded(dataset, manifest, input.encoding):
            return None
        return readable(dataset, manifest) if limited else dataset

    choices = {name: getattr(input, name) for name in CHOICE_FIELDS}
    return shelf.open(open_pack, partial(pack_training, shelf, rule, input.encoding, choices, as_format_1))


def _training_packs(
    pack_dir: str | None, resize: int, stamp: str | None, classes: Sequence[str] | None
) -> Iterator[tuple[Path, Manifest]]:
    """The packs of any source and format that could be a run's. Those with this stamp come first."""
    roots = dict.fromkeys([packs_folder(pack_dir), packs_folder()])
    folders = [path.parent for root in roots for path in sorted(root.glob(f"*-{resize}-*/{MANIFEST}"))]
    for folder in sorted(folders, key=lambda folder: getattr(read_origin(folder), "stamp", "") != stamp):
        with suppress(UserError):  # damaged, or made by a later release that shares the folder
            manifest = read_manifest(folder)
            fits = manifest["resize"] == resize and manifest["classes"] == list(classes or manifest["classes"])
            if fits and "colour" in manifest and not is_draft(folder):
                yield folder, manifest


def _as_pack(data: str) -> Path | None:
    folder = Path(data).expanduser().absolute()
    return folder if any(os.path.exists(folder / f"{name}.records") for name in SPLITS) else None  # noqa: PTH110


def _choose(split: str | None, names: list[str]) -> str:
    if split and split not in names:
        raise NoSuchSplit(f"The data has no {split} split to score. It has: {', '.join(names)}.")
    return split or next(name for name in ("val", "test", "train") if name in names)


def _training_manifest(folder: Path, input: Input) -> Manifest:
    """A pack's splits are fixed, so it cannot honour a request for others."""
    manifest = read_manifest(folder)
    if "colour" not in manifest:
        raise UserError(f"The pack {folder} was made for evaluation only. Give the original data to train on.")
    _check_choices(folder, manifest, input)
    for name, value in vars(Rule.of(input).given(manifest["source_splits"])).items():
        if value not in (getattr(Rule, name), manifest["rule"][name], manifest["splitting"][name]):
            raise UserError(
                f"The pack {folder} was split with {flag('input.' + name)} {manifest['rule'][name]}, "
                f"not {value}. Give the original data to split it another way."
            )
    return manifest


def _check_choices(folder: Path, manifest: Manifest, input: Input) -> None:
    for name in CHOICE_FIELDS:
        if getattr(input, name) not in (None, manifest.get("choices", {}).get(name)):
            raise UserError(f"The pack {folder} has its labels, so {flag('input.' + name)} needs the original data.")


def _is_encoded(dataset: Dataset, manifest: Manifest, encoding: str) -> bool:
    """Whether `encoding` gives these very records, as auto and jpeg do alike for large pictures."""
    rows, wanted = dataset.splits["train"].rows, Encoder(manifest["resize"], encoding)
    decoded_alike = wanted.lossy == Encoder(manifest["resize"], manifest["encoding"]).lossy
    return decoded_alike and bool((rows["jpeg"] == wanted.is_jpeg(rows["height"], rows["width"])).all())
