"""seen.npz: the digests of the files that a run trained on and held out, so that a score can tell them apart."""

import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.dataset import reopen_dataset
from alexnet_jax.data.pack import Split
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic
from alexnet_jax.store.folder import CONFIG, MODEL, SEEN, SPLIT, Record, read_record, reading

# Digests by split. "train" includes what the runs that it started from trained on, and "kinds" says what those
# digests are of: "files", "pixels" of images in memory, or "unknown" for weights that did not say.
type Seen = dict[str, np.ndarray]


def write_seen(folder: Path, digests: Mapping[str, np.ndarray], inherited_from: str | Path | None = None) -> None:
    """Record each split's digests. `inherited_from` is the MODEL that the run starts from, if any.

    What the run is already recorded to have trained on is kept.
    """
    seen = {split: np.asarray(values, np.uint64) for split, values in digests.items()}
    seen["kinds"] = np.array(["files" if read_record(folder).config.data else "pixels"])
    seen = _with_training(seen, _stored(folder) or _inherited(inherited_from))
    with atomic(folder / SEEN) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **seen)


def read_seen(model: str | Path | None, data: str | None = None, _visited: tuple[Path, ...] = ()) -> Seen:
    """The digests that a MODEL trained on and held out. Empty if it has no record of them.

    A run of format 1 has no such file. Its data is looked for where it was, in the cache, and at `data`.
    """
    folder = run_of(model)
    if folder is None or folder in _visited:
        return {}
    if (folder / SEEN).exists():
        return _stored(folder)
    for place in (None, data) if data else (None,):
        with suppress(UserError):
            record = read_record(folder)
            seen = {name: split.digests for name, split in run_data(record, place).splits.items()}
            return _with_training(seen, _inherited(record.config.init, data, (*_visited, folder)))
    return {}


def is_complete(seen: Seen, in_memory: bool) -> bool:
    """Whether every training image would be recognised, among images in memory or among files."""
    return bool(seen) and _kinds(seen) == {"pixels" if in_memory else "files"}


def seen_by_name(model: str | Path | None, images: Split) -> Seen:
    """The last resort for format 1: beside the files that split.json holds out, all others count as trained on."""
    folder = run_of(model)
    if folder is None or not (folder / SPLIT).exists():
        return {}
    names = np.array([images.name(index) for index in range(len(images))], object)
    with reading(folder / SPLIT):
        held_out = {split: set(files) for split, files in json.loads((folder / SPLIT).read_bytes())["held_out"].items()}
    found = {split: np.array([name in files for name in names]) for split, files in held_out.items()}
    if not any(map(np.any, found.values())):
        return {}
    found["train"] = ~np.any(list(found.values()), axis=0)
    return {split: images.digests[rows] for split, rows in found.items()}


def run_of(model: str | Path | None) -> Path | None:
    """The run folder that a MODEL is, or whose own model file it is."""
    if model is None:
        return None
    path = Path(model).expanduser().resolve()
    folder = path.parent if path.name == MODEL else path
    return folder if (folder / CONFIG).is_file() and any((folder / name).exists() for name in (SEEN, SPLIT)) else None


def run_data(record: Record, data: str | None = None) -> Dataset:
    """A run's own splits, from its pack, from `data` or from where they were."""
    config = record.config
    return reopen_dataset(
        data or str(config.data),
        config.input,
        resize=record.preprocessing.resize,
        pack_dir=config.pack_dir if Path(config.pack_dir or "").expanduser().is_dir() else None,
        fingerprint=record.fingerprint,
        classes=record.classes,
        trained_on=config.data,
    )


def _stored(folder: Path) -> Seen:
    if not (folder / SEEN).exists():
        return {}
    try:
        with (folder / SEEN).open("rb") as file, np.load(file) as saved:
            return dict(saved)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{folder / SEEN} is damaged. Remove it, and the run's data is consulted instead.") from error


def _inherited(init: str | Path | None, data: str | None = None, visited: tuple[Path, ...] = ()) -> Seen:
    """torchvision's weights have seen ImageNet's training images, and nobody's own."""
    if init in (None, "torchvision"):
        return {}
    return read_seen(init, data, visited) or {"kinds": np.array(["unknown"])}


def _kinds(seen: Seen) -> set[str]:
    return set(seen.get("kinds", ["files"] if seen else []))  # format 1 had only files


def _with_training(seen: Seen, earlier: Seen) -> Seen:
    trained = np.concatenate([each.get("train", np.empty(0, np.uint64)) for each in (seen, earlier)])
    return seen | {"train": np.unique(trained), "kinds": np.array(sorted(_kinds(seen) | _kinds(earlier)))}
