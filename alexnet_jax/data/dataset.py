"""DATA as the trainer and the evaluator see it: classes and splits, packed on first use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from alexnet_jax.config import Colour, Input, flag
from alexnet_jax.console import note
from alexnet_jax.data.cache import packs_folder
from alexnet_jax.data.copies import among, in_two_classes
from alexnet_jax.data.depth import Levels
from alexnet_jax.data.encoding import Encoder
from alexnet_jax.data.names import display_name
from alexnet_jax.data.pack import MANIFEST, Manifest, Split, is_draft, open_split, read_manifest, read_origin, stem
from alexnet_jax.data.packing import colour_statistics, pack_scored, pack_training
from alexnet_jax.data.shelf import Shelf, place
from alexnet_jax.data.sources.listing import Reading, Source, some
from alexnet_jax.data.sources.locate import locate
from alexnet_jax.data.splitting import SPLITS, Rule
from alexnet_jax.errors import UserError

__all__ = [
    "Dataset",
    "NoSuchSplit",
    "Split",
    "colour_statistics",
    "open_dataset",
    "open_evaluation",
    "open_validation",
    "reopen_dataset",
]

CLUTTER = "257.clutter"  # Caltech-256's extra class, which some published results leave out
CHOICES = ("file_column", "label_column", "split_column", "class_depth")  # the fields of `Input` that say how to read
SHOWN = 12  # classes in a summary
DEFAULT_INPUT = Input()


class NoSuchSplit(UserError):
    pass


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    splits: dict[str, Split]  # of train, val and test, those that have images
    mean: Colour  # of training pixels, from 0 to 1
    std: Colour
    pca: np.ndarray  # (3, 3): each column is an eigenvector times the root of its eigenvalue
    fingerprint: str  # of the images, labels and splits, wherever they are kept
    path: Path | None = None  # of the pack
    splitting: dict[str, Any] = field(default_factory=lambda: {"held_out": []})
    levels: Levels | None = None  # black and white, if there are files of more than 8 bits
    labels_from: str = ""
    left_out: tuple[str, ...] = ()  # whole sentences
    with_copies: dict[str, Split] = field(default_factory=dict)  # a pack's splits with the images that are not scored

    def record(self) -> dict[str, Any]:
        """How the splits were made and which images were held out, as JSON."""
        held_out = {name: self.splits[name] for name in self.splitting["held_out"] if name in self.splits}
        return self.splitting | {
            "clutter": "kept as a class" if CLUTTER in self.classes else None,
            "counts": {name: len(split) for name, split in self.splits.items()},
            "held_out": {name: [s.name(i) for i in range(len(s))] for name, s in held_out.items()},
            "skipped": {name: split.skipped for name, split in self.splits.items() if split.skipped},
            "left_out": list(self.left_out),
        }

    def counts(self) -> dict[str, list[int]]:
        """For each split, the number of images of each class."""
        return {name: np.bincount(s.labels, minlength=len(self.classes)).tolist() for name, s in self.splits.items()}

    def summary(self) -> list[str]:
        """Lines that show what was understood: the classes and splits, where labels came from, what was left out."""
        counts, total = self.counts(), len(self.classes)
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        lines = [
            f"{total:,} classes; {sizes} images." + (self.labels_from and f" Labels come from {self.labels_from}.")
        ]
        if held_out := [name for name in self.splitting["held_out"] if name in self.splits]:
            lines[0] += f" We held out {' and '.join(held_out)}."
        shown = range(total)
        if total > SHOWN:  # the smallest, the largest, and others from first to last
            ends = np.argmin(counts["train"]), np.argmax(counts["train"])
            shown = sorted({*ends, *np.linspace(0, total - 1, SHOWN - 2, dtype=int)})
        lines.append("".join(f"{name:>10}" for name in counts))
        for i in shown:  # the name comes last, where its length cannot upset the columns
            label, name = self.classes[i], display_name(self.classes[i])
            cells = "".join(f"{column[i]:>10,}" for column in counts.values())
            lines.append(f"{cells}  {label}" + ("" if name == label else f" ({name})"))
        if len(shown) < total:
            lines.append(f"{'':{10 * len(counts)}}  and {total - len(shown):,} more classes")
        if self.levels:
            lines.append(f"In files of more than 8 bits, {self.levels[0]:g} is black and {self.levels[1]:g} is white.")
        return lines + list(self.left_out)

    def with_validation(self, split: Split) -> "Dataset":
        """The data set with these images, labelled by its classes, as its validation split: less those it trains on."""
        scored, left_out = _scorable({"train": self.splits["train"], "val": split})
        if not len(scored["val"]):
            raise UserError("Every validation image is a training image, or has two labels. Give others.")
        return replace(
            self,
            splits={name: s for name in SPLITS if (s := (self.splits | scored).get(name)) is not None},
            fingerprint=f"{_own(self.fingerprint)}+{_fingerprint(self.classes, {'val': scored['val']}, None)}",
            splitting=self.splitting | {"held_out": [name for name in self.splitting["held_out"] if name != "val"]},
            left_out=tuple(dict.fromkeys([*self.left_out, *_skipped({"val": split}, {}), *left_out])),
        )


def open_dataset(data: str, input: Input, *, resize: int, pack_dir: str | None = None) -> Dataset:
    """The data to train on. Its validation and test splits hold no copy of a training image."""
    if folder := _as_pack(data):
        manifest = _training_manifest(folder, input)
        dataset = _readable(_open_training(folder, manifest, resize), manifest)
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
            if (dataset := _open_training(folder, manifest, resize, keep_copies)).fingerprint == _own(fingerprint):
                return dataset
        return None

    def refusal(found: Sequence[str], pack: Path | None = None) -> UserError:
        added, lost = sorted({*found} - {*(classes or found)}), sorted({*(classes or found)} - {*found})
        causes = [f"{what}: {some(names)}" for what, names in (("new classes", added), ("no class", lost)) if names]
        cause = f"it has {', and '.join(causes)}" if causes else "images have been added, removed, moved or changed"
        advice = f"the run's pack {pack}" if pack else "the run's own images"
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
                    note(f"{data} {changed} since the run began. The images come from the run's own pack, {folder}.")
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
        if _levels(manifest) != (levels and tuple(levels)) and _has_deep_images(images):
            return None
        _check_readable([images], f"{name} " if name != "train" else "", manifest)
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
    """A source's images (val, else test, else all), labelled by `dataset.classes`, for `Dataset.with_validation`."""
    classes, split = open_evaluation(data, resize=resize, pack_dir=pack_dir, input=input, levels=dataset.levels)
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
        if manifest.get("as_format_1") != as_format_1 or Rule(**manifest["rule"]).given(splits) != rule.given(splits):
            return None
        dataset = _open_training(folder, manifest, shelf.resize)
        if not _is_encoded(dataset, manifest, input.encoding):
            return None
        return _readable(dataset, manifest) if limited else dataset

    choices = {name: getattr(input, name) for name in CHOICES}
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
    for name in CHOICES:
        if getattr(input, name) not in (None, manifest.get("choices", {}).get(name)):
            raise UserError(f"The pack {folder} has its labels, so {flag('input.' + name)} needs the original data.")


def _is_encoded(dataset: Dataset, manifest: Manifest, encoding: str) -> bool:
    """Whether `encoding` gives these very records, as auto and jpeg do alike for large pictures."""
    rows, wanted = dataset.splits["train"].rows, Encoder(manifest["resize"], encoding)
    as_drafted = wanted.lossy == Encoder(manifest["resize"], manifest["encoding"]).lossy
    return as_drafted and bool((rows["jpeg"] == wanted.is_jpeg(rows["height"], rows["width"])).all())


def _levels(manifest: Manifest) -> Levels | None:
    return tuple(levels) if (levels := manifest.get("levels")) else None


def _has_deep_images(split: Split) -> bool:
    return "range" in (split.rows.dtype.names or ()) and not np.isnan(split.rows["range"]).all()


def _open_training(folder: Path, manifest: Manifest, resize: int, keep_copies: bool = False) -> Dataset:
    classes, colour, levels = tuple(manifest["classes"]), manifest["colour"], _levels(manifest)
    packed = {name: open_split(folder, manifest, name, resize) for name in SPLITS if name in manifest["splits"]}
    splits, copies = _scorable(packed)
    if keep_copies and (count := sum(map(len, packed.values())) - sum(map(len, splits.values()))):
        splits, copies = packed, [f"This run's scores include {count:,} images that are trained on or in two classes."]
    return Dataset(
        classes=classes,
        splits={name: split for name, split in splits.items() if len(split) or name == "train"},
        mean=tuple(colour["mean"]),
        std=tuple(colour["std"]),
        pca=np.array(colour["pca"], np.float32),
        fingerprint=_fingerprint(classes, splits, levels),
        path=folder,
        splitting=manifest["splitting"],
        levels=levels,
        labels_from=manifest.get("labels_from", "the pack"),
        left_out=(*manifest.get("left_out", ()), *_skipped(packed, manifest), *copies),
        with_copies=packed,
    )


def _scorable(splits: dict[str, Split]) -> tuple[dict[str, Split], list[str]]:
    """The splits without held-out files that are trained on or have two labels, and sentences that name them."""
    digests, labels = (np.concatenate([getattr(s, part) for s in splits.values()]) for part in ("digests", "labels"))
    disputed, kept, lines = in_two_classes(digests, labels), {}, []
    for name, split in splits.items():
        dropped = among(split.digests, disputed)
        found = {"are also in another class": dropped}
        if name != "train":
            copies = among(split.digests, splits["train"].digests)
            found = {"are copies of training images": copies, "are also in another class": dropped & ~copies}
            dropped = dropped | copies
        kept[name] = split.subset(~dropped) if name != "train" and dropped.any() else split
        for what, mask in found.items():
            if count := mask.sum():
                names = ", ".join(map(split.name, np.flatnonzero(mask)[:5])) + f" and {count - 5:,} more" * int(
                    count > 5
                )
                lines.append(
                    f"{count:,} {name} images {what}{'' if name == 'train' else ', and are not scored'}: {names}."
                )
    return kept, lines


def _fingerprint(classes: tuple[str, ...], splits: dict[str, Split], levels: Levels | None) -> str:
    fingerprint = xxhash.xxh3_128(ascii(classes).encode() + (ascii(levels).encode() if levels else b""))
    for name, split in sorted(splits.items()):
        fingerprint.update(name.encode() + split.digests.tobytes() + split.labels.astype("<i4").tobytes())
    return fingerprint.hexdigest()


def _own(fingerprint: str) -> str:
    """Without the part that `with_validation` adds."""
    return fingerprint.partition("+")[0]


def _with_reasons(names: list[str], manifest: Manifest) -> str:
    reasons = manifest.get("reasons", {})
    return some((f"{name} is {reasons[name]}" if name in reasons else name for name in names), 10)


def _skipped(splits: dict[str, Split], manifest: Manifest) -> list[str]:
    return [
        f"Skipped {len(split.skipped):,} unreadable in {name}: {_with_reasons(split.skipped, manifest)}."
        for name, split in splits.items()
        if split.skipped
    ]


def _readable(dataset: Dataset, manifest: Manifest) -> Dataset:
    made = ["train", *dataset.splitting["held_out"]]
    _check_readable([dataset.with_copies[name] for name in made], "training ", manifest)
    for name, split in dataset.with_copies.items():
        if name not in made:
            _check_readable([split], f"{name} ", manifest)
    return dataset


def _check_readable(splits: list[Split], kind: str, manifest: Manifest) -> None:
    """The limit on what may be skipped in one split of a source, which we may have divided."""
    skipped = [name for split in splits for name in split.skipped]
    total = sum(map(len, splits)) + len(skipped)
    if not len(splits[0]) or len(skipped) > max(5, total / 100):
        raise UserError(
            f"{len(skipped):,} of {total:,} {kind}images cannot be read, "
            f"which is too many to skip: {_with_reasons(skipped, manifest)}. Mend or remove them."
        )
