"""DATA as the trainer and the evaluator see it: classes and splits, packed on first use."""

import dataclasses
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from alexnet_jax.config import Colour, Input, flag
from alexnet_jax.console import note
from alexnet_jax.data.cache import finished_packs, open_or_build, pack_folder
from alexnet_jax.data.pack import FORMAT, MANIFEST, DamagedPack, Manifest, Split, open_split, read_manifest, sealed
from alexnet_jax.data.packing import Encoder, check_room, write_split
from alexnet_jax.data.sources.listing import Listing, Source, some
from alexnet_jax.data.sources.locate import locate
from alexnet_jax.data.splitting import SPLITS, Rule, fractions, hold_out, known_classes_only
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic

__all__ = ["Dataset", "Split", "open_dataset", "open_evaluation"]

COLOUR_SAMPLE = 2000  # images
CLUTTER = "257.clutter"  # Caltech-256's extra class, which some published results leave out


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    splits: dict[str, Split]  # of train, val and test, those that have images
    mean: Colour  # of training pixels, from 0 to 1
    std: Colour
    pca: np.ndarray  # (3, 3): each column is an eigenvector times the root of its eigenvalue
    fingerprint: str  # of the images, labels and splits, wherever they are kept
    path: Path
    splitting: dict[str, Any]

    def record(self) -> dict[str, Any]:
        """How the splits were made and which images were held out, as JSON."""
        held_out = {name: self.splits[name] for name in self.splitting["held_out"] if name in self.splits}
        return self.splitting | {
            "clutter": "kept as a class" if CLUTTER in self.classes else None,
            "counts": {name: len(split) for name, split in self.splits.items()},
            "held_out": {name: [s.name(i) for i in range(len(s))] for name, s in held_out.items()},
            "skipped": {name: split.skipped for name, split in self.splits.items() if split.skipped},
        }


def open_dataset(data: str, input: Input, *, resize: int, pack_dir: str | None = None) -> Dataset:
    """The data to train on."""
    rule = Rule.of(input)
    if folder := _as_pack(data):
        _check_rule(folder, rule)
        return _open_training(folder, resize)
    source = locate(data, input)
    folder = pack_folder(source, resize, pack_dir, input.encoding, rule)
    for other, manifest in finished_packs(source, resize, pack_dir).items():
        splits, same_encoding = manifest["source_splits"], manifest["encoding"] == input.encoding
        if same_encoding and Rule(**manifest["rule"]).given(splits) == rule.given(splits):
            folder = other
    build = partial(_pack_training, source=source, rule=rule, encode=Encoder(resize, input.encoding))
    return open_or_build(folder, partial(_open_training, resize=resize), build)


def open_evaluation(
    data: str, *, resize: int, split: str | None = None, pack_dir: str | None = None
) -> tuple[tuple[str, ...], Split]:
    """The images to score and the classes among them: `split`, else val, else test, else every image."""
    if folder := _as_pack(data):
        manifest = read_manifest(folder)
        exact = [name for name in manifest["splits"] if name != "train" or "colour" not in manifest]
        if not exact:
            raise UserError(f"The pack {data} has only training copies. Give the original data to score it.")
        return _open_scored(folder, _choose(split, exact), resize)
    source = locate(data)
    for folder, manifest in finished_packs(source, resize, pack_dir).items():
        with suppress(DamagedPack):
            if (name := _choose(split, manifest["source_splits"])) in manifest["as_in_source"]:
                return _open_scored(folder, name, resize)

    def open_pack(folder: Path) -> tuple[tuple[str, ...], Split]:
        return _open_scored(folder, _choose(split, read_manifest(folder)["source_splits"]), resize)

    build = partial(_pack_scored, source=source, split=split, resize=resize)
    return open_or_build(pack_folder(source, resize, pack_dir, "scored", split), open_pack, build)


def _as_pack(data: str) -> Path | None:
    folder = Path(data).expanduser().absolute()
    return folder if any(os.path.exists(folder / f"{name}.records") for name in SPLITS) else None  # noqa: PTH110


def _choose(split: str | None, names: list[str]) -> str:
    if split and split not in names:
        raise UserError(f"The data has no {split} split to score. It has: {', '.join(names)}.")
    return split or next(name for name in ("val", "test", "train") if name in names)


def _check_rule(folder: Path, rule: Rule) -> None:
    """A pack's splits are fixed, so it cannot honour a request for others."""
    manifest = read_manifest(folder)
    if "colour" not in manifest:
        raise UserError(f"The pack {folder} was made for evaluation only. Give the original data to train on.")
    for field, value in vars(rule.given(manifest["source_splits"])).items():
        if value not in (getattr(Rule, field), manifest["rule"][field], manifest["splitting"][field]):
            raise UserError(
                f"The pack {folder} was split with {flag('input.' + field)} {manifest['rule'][field]}, "
                f"not {value}. Give the original data to split it another way."
            )


def _pack_training(folder: Path, source: Source, rule: Rule, encode: Encoder) -> None:
    found = source.list().splits
    if "train" not in found:
        raise UserError(f"{source.name} has {' and '.join(found)} images but none to train on. Add a train folder.")
    given = known_classes_only(found)
    listing = hold_out(given, rule)
    if len({example.label for example in listing["train"]}) < 2:
        raise UserError(
            f"{source.name} has only one class, {listing['train'][0].label}. "
            "Give the folder that holds one folder of pictures for each class."
        )
    manifest = _write_splits(folder, listing, found, encode)
    train = open_split(folder, "train", manifest["splits"]["train"], encode.resize)
    val_fraction, test_fraction = fractions(given, rule)
    used = {"val_fraction": val_fraction, "test_fraction": test_fraction}
    splitting = vars(rule) | used | {"held_out": [name for name in listing if name not in given]}
    _finish(folder, manifest | {"colour": _colour(train), "rule": vars(rule), "splitting": splitting})


def _pack_scored(folder: Path, source: Source, split: str | None, resize: int) -> None:
    found = source.list().splits
    name = _choose(split, list(found))
    _finish(folder, _write_splits(folder, {name: found[name]}, found, Encoder(resize, "view")))


def _write_splits(folder: Path, listing: Listing, found: Listing, training: Encoder) -> Manifest:
    classes = sorted({example.label for examples in listing.values() for example in examples})
    encoders = {name: training if name == "train" else Encoder(training.resize, "view") for name in listing}
    folder.mkdir(exist_ok=True)
    check_room(folder, [(listing[name], encoders[name]) for name in listing])
    note(f"Packing {sum(map(len, listing.values())):,} images into {folder}")
    return {
        "format": FORMAT,
        "resize": training.resize,
        "encoding": training.encoding,
        "classes": classes,
        "splits": {name: write_split(folder, name, listing[name], classes, encoders[name]) for name in listing},
        "source_splits": list(found),
        "as_in_source": [n for n in listing if encoders[n].encoding == "view" and listing[n] == found.get(n)],
    }


def _finish(folder: Path, manifest: Manifest) -> None:
    with atomic(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps(sealed(manifest), indent=1))


def _colour(train: Split) -> dict[str, Any]:
    """The mean and covariance of pixels, from images spread evenly over the classes."""
    moments = np.zeros((4, 4))  # sums of products of (red, green, blue, 1)
    for index in range(0, len(train), 1 + len(train) // COLOUR_SAMPLE):
        image = train.stored(index)
        stride = max(1, min(image.shape[:2]) // 32) | 1  # odd, so as not to keep step with JPEG's blocks
        pixels = np.insert(image[::stride, ::stride].reshape(-1, 3) / 255, 3, 1, axis=1)
        moments += pixels.T @ pixels / len(pixels)
    moments /= moments[3, 3] or 1
    mean = moments[3, :3]
    covariance = moments[:3, :3] - np.outer(mean, mean)
    values, vectors = np.linalg.eigh(covariance)
    vectors *= np.where(vectors[0] < 0, -1, 1)  # LAPACK builds differ in the signs they choose
    return {
        "mean": mean.tolist(),
        "std": np.sqrt(covariance.diagonal().clip(1 / 255**2)).tolist(),
        "pca": (vectors * np.sqrt(values.clip(0)))[:, ::-1].tolist(),
    }


def _open(folder: Path, manifest: Manifest, name: str, resize: int) -> Split:
    split = open_split(folder, name, manifest["splits"][name], resize)
    if resize != manifest["resize"] and not split.rows["whole"].all():
        raise UserError(
            f"The pack {folder} holds images resized to {manifest['resize']} pixels, "
            f"and {resize} are needed. Give the original data."
        )
    return split


def _open_training(folder: Path, resize: int) -> Dataset:
    manifest = read_manifest(folder)
    classes, colour = tuple(manifest["classes"]), manifest["colour"]
    splits = {name: _open(folder, manifest, name, resize) for name in manifest["splits"]}
    training = [splits[name] for name in ("train", *manifest["splitting"]["held_out"])]
    skipped = [name for split in training for name in split.skipped]
    total = sum(map(len, training)) + len(skipped)
    if not len(splits["train"]) or len(skipped) > max(5, total / 100):
        raise UserError(
            f"{len(skipped):,} of {total:,} training images cannot be read, "
            f"which is too many to skip: {some(skipped, 10)}. Mend or remove them."
        )
    fingerprint = xxhash.xxh3_128(ascii(classes).encode())
    for name, split in sorted(splits.items()):
        fingerprint.update(name.encode() + split.rows["digest"].tobytes() + split.rows["label"].tobytes())
        if split.skipped:
            note(f"Skipped {len(split.skipped):,} unreadable in {name}: {some(split.skipped, 20)}")
    return Dataset(
        classes=classes,
        splits={name: split for name, split in splits.items() if len(split)},
        mean=tuple(colour["mean"]),
        std=tuple(colour["std"]),
        pca=np.array(colour["pca"], np.float32),
        fingerprint=fingerprint.hexdigest(),
        path=folder,
        splitting=manifest["splitting"],
    )


def _open_scored(folder: Path, name: str, resize: int) -> tuple[tuple[str, ...], Split]:
    manifest = read_manifest(folder)
    split = _open(folder, manifest, name, resize)
    if not len(split):
        raise UserError(f"None of the images to score can be read: {some(split.skipped)}. Mend or replace them.")
    present, labels = np.unique(split.labels, return_inverse=True)
    classes = tuple(manifest["classes"][label] for label in present)
    return classes, dataclasses.replace(split, labels=labels.astype(np.int32))
