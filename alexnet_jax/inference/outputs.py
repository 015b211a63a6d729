"""A model's answers as files: a table for a spreadsheet, features for NumPy, and explanations."""

import csv
import unicodedata
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from alexnet_jax.console import printable
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic


def write_csv(file: IO[str], rows: Sequence[dict[str, Any]]) -> None:
    """A heading, and a line for each {"file", "top"}."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    ranks = ["", *(f"_{rank}" for rank in range(2, len(rows[0]["top"]) + 1))]
    writer.writerow(["file", *(f"{column}{rank}" for rank in ranks for column in ("label", "probability"))])
    for row in rows:
        pairs = ((_as_text(entry["label"]), round(entry["probability"], 6)) for entry in row["top"])
        writer.writerow([_as_text(row["file"]), *(cell for pair in pairs for cell in pair)])


def _as_text(cell: str) -> str:
    """An apostrophe goes before whatever a spreadsheet would take for a formula."""
    formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))
    return "'" * formula + printable(cell)


def check_features_path(path: Path) -> None:
    """Before the work is done. Only an earlier file of features may be replaced."""
    if path.suffix != ".npz" or not path.parent.is_dir():
        raise UserError(f"Cannot write features to {path}. Give a name that ends in .npz, in a folder that exists.")
    if path.exists():
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as earlier:
                if earlier.namelist() == ["files.npy", "features.npy"]:
                    return
        raise UserError(f"{path} holds something other than features, so it is left as it is. Choose another name.")


def write_features(path: Path, files: Sequence[str], features: Sequence[np.ndarray]) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, files=np.array(files), features=np.stack(features))


def explanation_path(folder: Path, number: int, picture: Path) -> Path:
    """Numbered, since pictures in different folders may share a name."""
    return folder / f"{number:04}-{picture.stem[:50]}.gradcam.png"
