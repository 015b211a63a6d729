"""A pretrained trunk's features, kept beside the packs, so that after a few edits only new pictures are computed."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import xxhash

from alexnet_jax.console import note
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.pack import checksum, read_origin, stem
from alexnet_jax.files import atomic
from alexnet_jax.model.layers import Custom, Network
from alexnet_jax.model.trained import Trained
from alexnet_jax.parallel.sharded import subtree

VERSION = 1  # raise it when the same settings come to give other features
MOST_BYTES = 5e8  # in one file: 13,000 photos for training, or 7,700 for checking labels


@dataclass(frozen=True)
class FeatureCache:
    """One file for each source and use. It holds only the last set of features, so it does not grow with edits."""

    path: Path

    @classmethod
    def of(
        cls, data: Dataset, use: Literal["training", "labels"], network: Network, size: int
    ) -> "FeatureCache | None":
        """None for more than `MOST_BYTES`, for a user's layer, whose code may have changed, and if any of the
        pictures are in memory, where they have no checksums.
        """
        origin = read_origin(data.path) if data.path else None
        splits = [data.splits["train"]] if use == "training" else (data.with_copies or data.splits).values()
        if not (data.path and origin and all(split.path for split in splits)):
            return None
        if size > MOST_BYTES or any(isinstance(x, Custom) for x in network.trunk):
            return None
        source = f"{stem(origin.source, origin.resize)}{checksum(os.fsencode(origin.source)):016x}"
        return cls(data.path.with_name(f"{source}.{use}.npz"))

    def get(
        self, rows: np.ndarray, model: Trained, settings: object, compute: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The features of a pack's `rows`, an entry for each. `compute(indices)` gives those that the file lacks.

        A picture is known by its stored pixels, whatever its name, label or split. `settings` is all else that the
        features depend on besides the model's trunk and preprocessing.
        """
        key, pictures = _key(model, settings), rows["checksum"] + rows["height"]
        known, features = self._read(key)
        places = {picture: place for place, picture in enumerate(known.tolist())}
        missing = np.flatnonzero(~np.isin(pictures, known))
        if len(missing) < len(pictures):
            note(f"Reusing the features of {len(pictures) - len(missing):,} of {len(pictures):,} images.")
        if len(missing):
            places |= {picture: place for place, picture in enumerate(pictures[missing].tolist(), len(known))}
            features = np.concatenate([features, compute(missing)]) if len(known) else compute(missing)
        features = features[[places[picture] for picture in pictures.tolist()]]
        if len(missing) or not np.isin(known, pictures).all():  # a deleted photo's features go too
            with suppress(OSError), atomic(self.path) as scratch:  # the folder may be read-only or full
                scratch.touch(0o600)
                with scratch.open("wb") as file:
                    np.savez(file, key=key, pictures=pictures, features=features)
        return features

    def _read(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Nothing, unless the file is whole and was made with this key. Whatever is wrong with it, it is replaced."""
        with suppress(Exception), self.path.open("rb") as file, np.load(file) as saved:
            if saved.zip.testzip() is None and saved["key"] == key:  # NumPy may stop reading before a member's CRC
                return saved["pictures"], saved["features"]
        return np.empty(0, np.uint64), np.empty(0)


def _key(model: Trained, settings: object) -> str:
    network, kernels = model.network, (VERSION, jax.__version__, jax.local_devices()[0].device_kind)
    digest = xxhash.xxh3_128(
        ascii((kernels, network.trunk, network.image_size, model.preprocessing, settings)).encode()
    )
    for array in jax.tree.leaves([subtree(network.trunk_nodes, tree) for tree in (model.params, model.stats)]):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
