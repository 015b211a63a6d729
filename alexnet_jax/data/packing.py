"""Writing a pack: into a draft that nobody else writes, in bounded memory, and decoding only what is new."""

import json
import shutil
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_jax.console import note, progress
from alexnet_jax.data.copies import SKETCH, find_groups
from alexnet_jax.data.depth import Levels, choose_levels
from alexnet_jax.data.encoding import Donor, Encoder, encoded
from alexnet_jax.data.pack import FORMAT, MANIFEST, ROW, Manifest, Origin, Split, checksum, open_split, sealed
from alexnet_jax.data.shelf import Shelf
from alexnet_jax.data.sources.listing import Example, Listing, Reading, some
from alexnet_jax.data.splitting import SPLITS, Rule, fractions, hold_out, keep_together, known_classes_only
from alexnet_jax.errors import UserError

COLOUR_SAMPLE = 2000  # images


class Draft:
    """A pack in the making. Records are only ever added; `finish` says which of them count."""

    def __init__(self, folder: Path, origin: Origin, donors: list[Donor], sketching: bool) -> None:
        self.folder, self.origin, self.donors, self.sketching = folder, origin, donors, sketching
        self.examples: Listing = defaultdict(list)  # one for each row of the index
        self.gone: dict[str, list[int]] = defaultdict(list)  # rows whose images have moved
        self.sketches = bytearray()  # in the order of adding
        self.reasons: dict[str, str] = {}
        self.absent: list[str] = []

    def encoder(self, split: str) -> Encoder:
        encoding = self.origin.encoding if split == "train" else "view"
        encoder = Encoder(self.origin.resize, encoding, self.origin.levels, self.sketching)
        return replace(encoder, donors=tuple(donor for donor in self.donors if donor.suits(encoder)))

    def rows(self, split: str) -> np.ndarray:
        return np.fromfile(self.folder / f"{split}.index", ROW)

    def add(self, split: str, examples: list[Example]) -> None:
        with (
            (self.folder / f"{split}.records").open("ab") as records,
            (self.folder / f"{split}.index").open("ab") as index,
            progress(f"Packing {split}", len(examples)) as advance,
            closing(encoded(examples, self.encoder(split))) as chunks,
        ):
            for chunk in chunks:
                chunk.rows["offset"] += np.uint64(records.tell())
                records.write(chunk.records)
                index.write(chunk.rows.tobytes())
                self.sketches += chunk.sketches
                self.reasons |= chunk.reasons
                self.absent += chunk.absent
                advance(len(chunk.rows))
        self.examples[split] += examples

    def finish(self, reading: Reading, left_out: list[str]) -> Manifest:
        """Label the rows, and describe the splits as every pack's manifest does."""
        classes = sorted({example.label for examples in self.examples.values() for example in examples})
        names = [name for name, examples in self.examples.items() if len(examples) > len(self.gone[name])]
        scored = [name for name in names if self.encoder(name).encoding == "view" and not self.gone[name]]
        return {
            "format": FORMAT,
            "resize": self.origin.resize,
            "encoding": self.origin.encoding,
            "classes": classes,
            "splits": {name: self._seal(name, classes) for name in names},
            "source_splits": list(reading.splits),
            "as_in_source": [name for name in scored if self.examples[name] == reading.splits.get(name)],
            "levels": self.origin.levels,
            "labels_from": reading.labels_from,
            "left_out": reading.left_out + left_out,
            "reasons": self.reasons,
        }

    def _seal(self, split: str, classes: list[str]) -> dict[str, int]:
        examples, rows = self.examples[split], self.rows(split)
        numbers = {label: number for number, label in enumerate(classes)}
        rows["label"] = np.fromiter((numbers[example.label] for example in examples), np.int32, len(examples))
        rows["label"][self.gone[split]] = -1
        names = np.fromiter((example.file.name for example in examples), object, len(examples))
        order = np.argsort(names, kind="stable")
        order = order[np.argsort(rows["label"][order].astype(np.uint32), kind="stable")]  # those that are gone last
        rows["rank"][order] = np.arange(len(rows))
        kept = names[order[: len(rows) - len(self.gone[split])]]
        paths = {part: self.folder / f"{split}.{part}" for part in ("records", "index", "names")}
        with paths["index"].open("r+b") as index, paths["names"].open("wb") as file:
            index.write(rows.data)
            file.writelines(name.encode(errors="surrogateescape") + b"\0" for name in kept)
        seal = {"index": checksum(rows.data), "names": checksum(paths["names"].read_bytes())}
        return {"bytes": paths["records"].stat().st_size} | seal

    def publish(self, shelf: Shelf, manifest: Manifest) -> Path:
        (self.folder / MANIFEST).write_text(json.dumps(sealed(manifest), indent=1))
        return shelf.publish(self.folder, replace(self.origin, absent=tuple(sorted(set(self.absent)))))


def pack_training(shelf: Shelf, rule: Rule, encoding: str, choices: dict[str, Any], as_format_1: bool = False) -> Path:
    """Pack a source to train on. `as_format_1` splits by names alone and leaves deep pictures their types' ranges."""
    reading = shelf.source.list()
    if "train" not in reading.splits:
        found = " and ".join(reading.splits)
        raise UserError(f"{shelf.source.name} has {found} images but none to train on. Add a train folder.")
    given, left_out = known_classes_only(reading.splits)
    listing = hold_out(given, rule)
    if len({example.label for example in listing["train"]}) < 2:
        raise UserError(
            f"{shelf.source.name} has only one class, {listing['train'][0].label}. "
            "Give the folder that holds one folder of pictures for each class."
        )
    made = [name for name in listing if name == "train" or name not in given]  # from the source's training images
    regroup = len(made) > 1 and not as_format_1
    origin = shelf.origin(encoding, (rule, choices, as_format_1), None if as_format_1 else shelf.last_levels())
    with ExitStack() as stack:
        ordered = {name: listing[name] for name in [*made, *listing]}
        draft = _drafted(stack, shelf, origin, ordered, regroup)
        levels = None if as_format_1 else _levels(draft, made)
        if levels and levels != origin.levels:
            draft = _drafted(stack, shelf, replace(origin, levels=levels), ordered, regroup)
        draft.origin = replace(origin, levels=levels)
        if regroup:
            left_out += _regroup(draft, made, rule)
        manifest = draft.finish(reading, left_out)
        val_fraction, test_fraction = fractions(given, rule)
        used = {"val_fraction": val_fraction, "test_fraction": test_fraction}
        manifest |= {
            "colour": colour_statistics(open_split(draft.folder, manifest, "train", origin.resize)),
            "rule": vars(rule),
            "splitting": vars(rule) | used | {"held_out": [name for name in made[1:] if name in manifest["splits"]]},
            "choices": choices,
            "as_format_1": as_format_1,
            "regrouped": any(draft.gone.values()),
        }
        return draft.publish(shelf, manifest)


def pack_scored(shelf: Shelf, reading: Reading, split: str, levels: Levels | None) -> Path:
    """Pack one split of a source to be scored."""
    with ExitStack() as stack:
        draft = _drafted(stack, shelf, shelf.origin("view", split, levels), {split: reading.splits[split]}, False)
        return draft.publish(shelf, draft.finish(reading, []))


def _drafted(stack: ExitStack, shelf: Shelf, origin: Origin, listing: Listing, sketching: bool) -> Draft:
    draft = Draft(Path(), origin, shelf.donors(), sketching)
    if _shortage(shelf.root, draft, listing):
        shelf.prune(origin)  # makes room, at the cost of decoding the old packs' images again
        if shortage := _shortage(shelf.root, draft, listing):
            raise UserError(f"{shortage} Free some space, or give a --pack-dir on another disk.")
    draft.folder = stack.enter_context(shelf.draft(origin))
    reusing = ", with the records of an earlier pack" if any(draft.encoder(name).donors for name in listing) else ""
    note(f"Packing {sum(map(len, listing.values())):,} images into {shelf.root}{reusing}")
    for name, examples in listing.items():
        draft.add(name, examples)
    return draft


def _shortage(root: Path, draft: Draft, listing: Listing) -> str | None:
    """Why the disk cannot hold the pack, judging by a sample where in doubt."""
    room, encoders = shutil.disk_usage(root).free, {name: draft.encoder(name) for name in listing}
    if sum(len(listing[name]) * (3 * e.aspect * e.resize**2 + 1000) for name, e in encoders.items()) < room:
        return None
    needed = 0.0
    for name, examples in listing.items():
        sample = examples[:: 1 + len(examples) // 100]
        size = sum(len(chunk.records) for chunk in encoded(sample, encoders[name]))
        needed += len(examples) * (size / len(sample) + ROW.itemsize)
    if needed <= room:
        return None
    return f"The pack needs about {needed / 1e6:,.0f} MB, and {root} has {room / 1e6:,.0f} MB free."


def _levels(draft: Draft, splits: list[str]) -> Levels | None:
    ranges = np.concatenate([draft.rows(name)["range"] for name in splits])
    ranges = ranges[~np.isnan(ranges[:, 0])]
    return choose_levels(float(ranges.min()), float(ranges.max())) if len(ranges) else None


def _regroup(draft: Draft, splits: list[str], rule: Rule) -> list[str]:
    """Move images until no copies lie in two of these splits, which were added first. Says what it did."""
    examples = [example for name in splits for example in draft.examples[name]]
    homes = [name for name in splits for _ in draft.examples[name]]
    starts = {name: homes.index(name) for name in splits}
    digests = np.concatenate([draft.rows(name)["digest"] for name in splits])
    numbers: dict[str, int] = {}
    labels = np.array([numbers.setdefault(example.label, len(numbers)) for example in examples])
    sketches = np.frombuffer(draft.sketches, SKETCH, len(examples))
    groups = [group for group in find_groups(digests, sketches, labels) if digests[group[0]]]  # 0 is unreadable
    draft.sketches = bytearray()
    moves = dict(sorted(keep_together(examples, homes, groups, rule).items()))
    for i in moves:
        draft.gone[homes[i]].append(i - starts[homes[i]])
    for name in SPLITS:
        if arrivals := [examples[i] for i, home in moves.items() if home == name]:
            draft.add(name, arrivals)
    if not moves:
        return []
    names = some(sorted(examples[i].file.name for i in moves))
    if rule.train_per_class:
        return [f"Left out {len(moves):,} copies or near-copies of images in another split: {names}."]
    return [f"Moved {len(moves):,} image(s) into the split that has their copies or near-copies: {names}."]


def colour_statistics(train: Split) -> dict[str, Any]:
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
