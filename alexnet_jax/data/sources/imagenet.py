"""ImageNet as it is downloaded: the official archives with the devkit, or Kaggle's layout."""

import csv
import io
import re

from alexnet_jax.console import note
from alexnet_jax.data.sources.archives import archive_files
from alexnet_jax.data.sources.listing import Example, File, Listing
from alexnet_jax.errors import UserError

TRAIN, VAL, DEVKIT = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz"
TRUTH, SYNSETS = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"  # in the devkit
SOLUTION = "LOC_val_solution.csv"  # Kaggle's
MARKS = {TRAIN, VAL, DEVKIT, TRUTH, SOLUTION}

_CLASS_FOLDER = re.compile(r"(?:^|/)(n\d{8})/")
_VAL_FOLDER = re.compile(r"(^|/)(ILSVRC2012_img_)?val(id|idation)?/", re.IGNORECASE)


def imagenet(files: list[File]) -> Listing:
    named = {file.base: file for file in files if not file.picture}
    pictures = [file for file in files if file.picture]
    val = [file for file in pictures if _VAL_FOLDER.search(file.name)]
    train = [file for file in pictures if _wnid(file) and not _VAL_FOLDER.search(file.name)]
    # People keep the archives beside what they unpacked from them.
    if not train and TRAIN in named:
        train = [file for file in archive_files(named[TRAIN], "train/") if file.picture and _wnid(file)]
    if not val and VAL in named:
        val = [file for file in archive_files(named[VAL], "val/") if file.picture]

    answers = {}
    if not all(map(_wnid, val)):
        answers = _solution(named[SOLUTION]) if SOLUTION in named else _ground_truth(named, val)
    labels = [_wnid(file) or answers.get(file.base.rpartition(".")[0], "") for file in val]
    if "" in labels:
        raise UserError(f"{SOLUTION} has no label for {val[labels.index('')].name}. Fetch it again.")
    if train and not val:
        note(f"There are no validation images here. To use the official ones, add {VAL} and {DEVKIT}.")
    listing = {"train": [Example(f, _wnid(f)) for f in train], "val": list(map(Example, val, labels))}
    return {split: examples for split, examples in listing.items() if examples}


def _wnid(file: File) -> str:
    return folder[1] if (folder := _CLASS_FOLDER.search(file.name)) else ""


def _solution(file: File) -> dict[str, str]:
    try:
        rows = csv.DictReader(io.StringIO(file.read().decode("utf-8-sig"), newline=""))
        return {row["ImageId"]: row["PredictionString"].split()[0] for row in rows}
    except (ValueError, LookupError, AttributeError, csv.Error) as error:
        raise UserError(f"{file.name} lacks an ImageId or a PredictionString. Fetch it again.") from error


def _ground_truth(named: dict[str, File], val: list[File]) -> dict[str, str]:
    """The devkit has an id for each image in name order. These are not class indices, but map to WNIDs."""
    from scipy.io import loadmat  # late: it is slow to import

    if DEVKIT in named:
        named = named | {file.base: file for file in archive_files(named[DEVKIT])}
    if TRUTH not in named or SYNSETS not in named:
        raise UserError(f"ImageNet's validation images have no labels. Put {DEVKIT} in the same folder.")
    try:
        synsets = loadmat(io.BytesIO(named[SYNSETS].read()))["synsets"].flat
        wnids = {int(synset[0].item()): str(synset[1].item()) for synset in synsets}
        labels = [wnids[int(number)] for number in named[TRUTH].read().split()]
    except Exception as error:  # a damaged MATLAB file may raise anything
        raise UserError(f"ImageNet's devkit is damaged ({type(error).__name__}). Fetch {DEVKIT} again.") from error
    if len(labels) != len(val):
        raise UserError(
            f"The devkit labels {len(labels):,} validation images, but there are {len(val):,}. Fetch {VAL} again."
        )
    return dict(zip(sorted(file.base.rpartition(".")[0] for file in val), labels, strict=True))
