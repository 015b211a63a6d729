"""seen.npz: the digests of the files that a run trained on and held out, by which a score leaves the former out."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic

SEEN = "seen.npz"

type Seen = dict[str, np.ndarray]  # by split. "train" includes what the runs that it started from trained on


def write_seen(folder: Path, digests: Mapping[str, np.ndarray], inherited_from: str | Path | None = None) -> None:
    """Record each split's digests. `inherited_from` is the MODEL that the run starts from, if any."""
    seen = {split: np.asarray(values, np.uint64) for split, values in digests.items()}
    earlier = [read_seen(folder) if (folder / SEEN).exists() else {}, read_seen(inherited_from or folder / SEEN)]
    trained = [known["train"] for known in (seen, *earlier) if "train" in known]
    if trained:
        seen["train"] = np.unique(np.concatenate(trained))
    with atomic(folder / SEEN) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **seen)


def read_seen(model: str | Path) -> Seen:
    """Empty if the model does not say."""
    path = Path(model) / SEEN
    if not path.is_file():
        return {}
    try:
        with np.load(path) as saved:
            return dict(saved)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged. Remove it, and the run's images are looked up in its data.") from error
