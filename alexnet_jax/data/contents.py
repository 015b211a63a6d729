"""What a data set holds, which of it may be scored, and how to say so."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from alexnet_jax.config import Colour
from alexnet_jax.data.copies import among, in_two_classes
from alexnet_jax.data.depth import Levels
from alexnet_jax.data.names import display_name
from alexnet_jax.data.pack import Manifest, Split, as_levels, open_split
from alexnet_jax.data.sources.listing import some
from alexnet_jax.data.splitting import SPLITS
from alexnet_jax.errors import UserError

CLUTTER = "257.clutter"  # Caltech-256's extra class, which some published results leave out
SHOWN = 12  # classes in a summary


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
    with_copies: dict[str, Split] = field(default_factory=dict)  # the splits with the images that are not scored

    def record(self) -> dict[str, Any]:
        """How the splits were made and which images were held out, as JSON."""
        held_out = {name: self.splits[name] for name in self.splitting["held_out"] if name in self.splits}
        return self.splitting | {
            "clutter": "kept as a class" if CLUTTER in self.classes else None,
            "counts": {name: len(split) for name, split in self.splits.items()},
            "held_out": {name: [s.name(i) for i in range(len(s))] for name, s in held_out.items()},
            "skipped": {name: split.skipped for name, split in self.splits.items() if split.skipped},
            "not_scored": self.not_scored(),
        }

    def not_scored(self) -> dict[str, list[str]]:
        """By split, the names of held-out files that are copies of training files or are in two classes."""
        names = {}
        for name, whole in self.with_copies.items():
            kept = self.splits.get(name, ())
            if len(kept) < len(whole):
                dropped = ~among(whole.digests, self.splits[name].digests) if kept else np.ones(len(whole), bool)
                names[name] = [whole.name(i) for i in np.flatnonzero(dropped).tolist()]
        return names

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
            lines[0] += f" The {' and '.join(held_out)} images are held out from the source's training images."
        shown: Sequence[int] = range(total)
        if total > SHOWN:  # the smallest, the largest, and others from first to last
            ends = int(np.argmin(counts["train"])), int(np.argmax(counts["train"]))
            shown = sorted({*ends, *np.linspace(0, total - 1, SHOWN - 2, dtype=int).tolist()})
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
            fingerprint=f"{own_part(self.fingerprint)}+{_fingerprint(self.classes, {'val': scored['val']}, None)}",
            splitting=self.splitting | {"held_out": [name for name in self.splitting["held_out"] if name != "val"]},
            with_copies=self.with_copies | {"val": split},
            left_out=tuple(dict.fromkeys([*self.left_out, *_skipped({"val": split}, {}), *left_out])),
        )


def from_pack(folder: Path, manifest: Manifest, resize: int, keep_copies: bool = False) -> Dataset:
    """The data set in a pack made for training. `keep_copies` scores every held-out image, as runs of format 1 do."""
    classes, colour, levels = tuple(manifest["classes"]), manifest["colour"], as_levels(manifest.get("levels"))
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
    labels = np.concatenate([split.labels for split in splits.values()])
    # By bytes and by pixels. Neither implies the other: a large JPEG is decoded at a fraction of its size to train on.
    kinds = [{name: getattr(s, kind) for name, s in splits.items()} for kind in ("digests", "pixel_digests")]
    disputed = [in_two_classes(np.concatenate(list(digests.values())), labels) for digests in kinds]
    kept, lines = {}, []
    for name, split in splits.items():
        dropped = np.logical_or(*(among(digests[name], twice) for digests, twice in zip(kinds, disputed, strict=True)))
        found = {"are also in another class": dropped}
        if name != "train":
            copies = np.logical_or(*(among(digests[name], digests["train"]) for digests in kinds))
            found = {"are copies of training images": copies, "are also in another class": dropped & ~copies}
            dropped = dropped | copies
        kept[name] = split.subset(~dropped) if name != "train" and dropped.any() else split
        for what, mask in found.items():
            if indices := np.flatnonzero(mask).tolist():
                fate = "" if name == "train" else ", and are not scored"
                lines.append(f"{len(indices):,} {name} images {what}{fate}: {some(map(split.name, indices))}.")
    return kept, lines


def _fingerprint(classes: tuple[str, ...], splits: dict[str, Split], levels: Levels | None) -> str:
    fingerprint = xxhash.xxh3_128(ascii(classes).encode() + (ascii(levels).encode() if levels else b""))
    for name, split in sorted(splits.items()):
        fingerprint.update(name.encode() + split.digests.tobytes() + split.labels.astype("<i4").tobytes())
    return fingerprint.hexdigest()


def own_part(fingerprint: str) -> str:
    """A fingerprint without the part that `with_validation` adds."""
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


def readable(dataset: Dataset, manifest: Manifest) -> Dataset:
    """The data set, unless too many files of one of the source's splits cannot be read."""
    made = ["train", *dataset.splitting["held_out"]]
    check_readable([dataset.with_copies[name] for name in made], "training ", manifest)
    for name, split in dataset.with_copies.items():
        if name not in made:
            check_readable([split], f"{name} ", manifest)
    return dataset


def check_readable(splits: list[Split], kind: str, manifest: Manifest) -> None:
    """The limit on what may be skipped in one split of a source, which we may have divided."""
    skipped = [name for split in splits for name in split.skipped]
    total = sum(map(len, splits)) + len(skipped)
    if not len(splits[0]) or len(skipped) > max(5, total / 100):
        raise UserError(
            f"{len(skipped):,} of {total:,} {kind}images cannot be read, "
            f"which is too many to skip: {_with_reasons(skipped, manifest)}. Mend or remove them."
        )
