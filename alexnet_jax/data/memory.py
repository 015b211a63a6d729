"""Data that a script already holds: `(images, labels)` arrays, or a `grain.MapDataset` of {"image", "label"}."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from alexnet_jax.console import progress
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.cores import cores
from alexnet_jax.data.encoding import MAX_ASPECT
from alexnet_jax.data.images import evaluation_view, resize_and_trim
from alexnet_jax.data.pack import ROW, Split, checksum
from alexnet_jax.data.packing import colour_statistics
from alexnet_jax.errors import UserError

MAX_CLASSES = 1_000_000  # a larger label is an identifier, and would ask for a last layer of many GB
SCAN_CHUNK = 64  # elements of a grain set that a thread reads at once


@dataclass(eq=False, kw_only=True)
class ArraySplit(Split):
    """The user's images, never copied as a whole. A large one is scaled down when it is read, as a pack's would be."""

    source: Any

    def __post_init__(self) -> None:
        """There is no file to open."""

    def original(self, index: int) -> np.ndarray:
        return self.source[self._number(index)]

    def name(self, index: int) -> str:
        return f"image {self._number(index)}"

    def _number(self, index: int) -> int:
        """The image's place in the user's data, of which this may be a subset."""
        return int(self.rows["rank"][index])

    def stored(self, index: int) -> np.ndarray:
        return _reduced(self.original(index), self.resize)

    def view(self, index: int) -> np.ndarray:
        image = self.original(index)
        ready = image.shape[:2] == (self.resize, self.resize)
        return image if ready else evaluation_view(Image.fromarray(image), self.resize)


@dataclass(eq=False, kw_only=True)
class GrainSplit(ArraySplit):
    """Its rows and labels are those of the first epoch. In a later one, the set's random maps give other elements."""

    classes: int

    def original(self, index: int) -> np.ndarray:
        return _element(self.source, self._number(index))["image"]

    @cached_property
    def fields(self) -> dict[str, np.ndarray]:
        """The first element but for its image, which says what shapes and types a batch has."""
        return {key: value for key, value in _element(self.source, 0).items() if key != "image"}

    def drawn(self, index: int, epoch: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """An element in some epoch: its stored image, and its other fields."""
        fields = _element(self.source, epoch * len(self.source) + self._number(index))  # grain counts on
        image = fields.pop("image")
        got, expected = ({key: value.shape for key, value in each.items()} for each in (fields, self.fields))
        if got != expected:
            raise UserError(f"Element {index} of the data has {got}, and the first has {expected}. Make them alike.")
        for key, value in fields.items():
            if not np.can_cast(value.dtype, first := self.fields[key].dtype, "same_kind"):
                raise UserError(f"'{key}' is {value.dtype} in element {index} and {first} in the first. Give one type.")
        _checked_classes(fields["label"], self.classes)
        return _reduced(image, self.resize), fields


def is_in_memory(data: object) -> bool:
    """Whether `data` is for this module to read: anything but a name or a path."""
    return data is not None and not isinstance(data, str) and not hasattr(data, "__fspath__")


def short_side(data: Any) -> int:
    """Of the first image."""
    return min((_element(data, 0)["image"] if _is_grain(data) else _arrays(data)[0][0]).shape[:2])


def open_in_memory(data: Any, *, resize: int, classes: int | None) -> Dataset:
    """The data to train on, with nothing held out. `classes` may be more than the labels need."""
    train = in_memory_split(data, resize=resize, classes=classes)
    count, colour = _checked_classes(train.labels, classes), colour_statistics(train)
    if count < 2:
        raise UserError("Every label is 0, so there is nothing to learn. Give images of at least two classes.")
    content = [train.rows[column].tobytes() for column in ("digest", "label")]
    content.append(repr((count, train.original(0).shape)).encode())
    return Dataset(
        classes=tuple(map(str, range(count))),
        splits={"train": train},
        mean=tuple(colour["mean"]),
        std=tuple(colour["std"]),
        pca=np.array(colour["pca"], np.float32),
        fingerprint=xxhash.xxh3_128_hexdigest(b"".join(content)),
    )


def in_memory_split(data: Any, *, resize: int, classes: int | None) -> ArraySplit:
    """Reads every image once, to check it and to take its digest."""
    if _is_grain(data):
        sides, digests, labels = map(np.array, zip(*_scanned(data, resize), strict=True))
    else:
        data, labels = _arrays(data)
        sides = np.array([_reduced(data[0], resize).shape[:2]])
        digests = np.fromiter(map(_digest, data), np.uint64, len(data))
    count = _checked_classes(labels, classes)
    rows = np.zeros(len(labels), ROW)
    rows["height"], rows["width"] = sides.T
    rows["digest"], rows["label"], rows["rank"] = digests, labels, np.arange(len(rows))
    fields: dict[str, Any] = {"path": None, "names": b"", "skipped": [], "resize": resize, "source": data}
    fields |= {"rows": rows, "labels": rows["label"].copy()}
    return GrainSplit(**fields, classes=count) if _is_grain(data) else ArraySplit(**fields)


def _is_grain(data: object) -> bool:
    grain = sys.modules.get("grain")  # importing it takes a second, and whoever has such a set has done so
    if not (grain and isinstance(data, grain.MapDataset)):
        return False
    if len(data) in (0, sys.maxsize):
        raise UserError("The grain data set is empty or endless. Give one epoch of it, without repeat().")
    return True


def _arrays(data: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise UserError(f"Data is a path, (images, labels) or a grain.MapDataset, not this {type(data).__name__}.")
    try:
        images, labels = map(np.asarray, data)
    except ValueError as error:
        raise UserError("The images or labels differ in shape. Stack them, or give a grain.MapDataset.") from error
    _check_pixels(images, "The images", ("N", "height", "width"))
    if labels.dtype.kind not in "iu" or labels.shape != images.shape[:1]:
        raise UserError(
            f"The labels must be one integer for each image, shaped ({len(images)},), "
            f"not {labels.dtype} {labels.shape}."
        )
    return images, labels


def _element(source: Any, index: int) -> dict[str, np.ndarray]:
    """A grain set's element as checked arrays. Text cannot go to a device, and is left out."""
    element, which = source[index], f"element {index % len(source)} of the data"
    if not isinstance(element, Mapping) or not {"image", "label"} <= element.keys():
        found = list(element) if isinstance(element, Mapping) else type(element).__name__
        raise UserError(f"Each element must be a dict with 'image' and 'label', unfiltered, but {which} is {found}.")
    fields = {key: np.asarray(value) for key, value in element.items()}
    _check_pixels(fields["image"], f"The image in {which}", ("height", "width"))
    if (label := fields["label"]).dtype.kind not in "iu" or label.ndim:
        raise UserError(
            f"The label in {which} must be one integer, not {label.dtype} {label.shape}. Leave it unbatched."
        )
    for key, value in fields.items():
        if value.dtype == object:
            raise UserError(
                f"'{key}' in {which} is neither a number nor an array of numbers. Map it to one, or drop it."
            )
    fields["label"] = label.astype(np.int64)
    return {key: value for key, value in fields.items() if value.dtype.kind not in "SU"}


def _scanned(source: Any, resize: int) -> list[tuple[tuple[int, ...], np.uint64, int]]:
    """Each element's stored sides, digest and label."""

    def scan(start: int) -> list[tuple[tuple[int, ...], np.uint64, int]]:
        elements = (_element(source, index) for index in range(start, min(start + SCAN_CHUNK, len(source))))
        return [(_reduced(e["image"], resize).shape[:2], _digest(e["image"]), int(e["label"])) for e in elements]

    rows = []
    with ThreadPoolExecutor(cores()) as pool, progress("Reading the data", len(source)) as advance:
        for chunk in pool.map(scan, range(0, len(source), SCAN_CHUNK)):
            rows += chunk
            advance(len(chunk))
    return rows


def _check_pixels(array: np.ndarray, what: str, axes: tuple[str, ...]) -> None:
    if array.dtype != np.uint8 or array.shape[len(axes) :] != (3,) or not array.size:
        raise UserError(
            f"{what} must be uint8 RGB from 0 to 255, shaped ({', '.join(axes)}, 3), not {array.dtype} {array.shape}."
        )


def _checked_classes(labels: np.ndarray, classes: int | None) -> int:
    """The number of classes, once the labels are known to be among them."""
    low, high, limit = int(labels.min()), int(labels.max()), classes or MAX_CLASSES
    if low < 0 or high >= limit:
        raise UserError(
            f"The data has the label {low if low < 0 else high}, but {limit:,} classes are numbered from 0 to "
            f"{limit - 1:,}. Number the labels from 0, and give the model a class for each."
        )
    return classes or high + 1


def _digest(image: np.ndarray) -> np.uint64:
    return np.uint64(checksum(np.ascontiguousarray(image).data))


def _reduced(image: np.ndarray, resize: int) -> np.ndarray:
    short, long = sorted(image.shape[:2])
    whole = short <= resize and long <= MAX_ASPECT * short
    return image if whole else np.asarray(resize_and_trim(Image.fromarray(image), resize, MAX_ASPECT))
