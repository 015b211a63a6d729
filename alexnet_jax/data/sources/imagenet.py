"""ImageNet as it is downloaded: the official archives with the devkit, Kaggle's layout, and either half unpacked."""

import csv
import io
import re
from collections import defaultdict

from alexnet_jax.data.names import imagenet_classes
from alexnet_jax.data.sources.archives import CLASS_TAR, archive_files
from alexnet_jax.data.sources.listing import Example, File, Reading, left_out
from alexnet_jax.data.sources.naming import is_plain_split, split_of
from alexnet_jax.data.sources.unpacking import half_unpacked
from alexnet_jax.errors import UserError

TRAIN, VAL, DEVKIT = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz"
TRUTH, SYNSETS = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"  # in the devkit
SOLUTION = "LOC_val_solution.csv"  # Kaggle's
MARKS = {TRAIN, VAL, DEVKIT, TRUTH, SOLUTION}
VAL_NAME = "ILSVRC2012_val_"  # begins the name of each validation picture
TRAIN_COUNT, VAL_COUNT = 1_281_167, 50_000

_WNID = re.compile(r"(?:^|/)(n\d{8})(?=/|$)")


def is_imagenet(files: list[File]) -> bool:
    """By its archives, or by a folder of nothing but its validation pictures. Imagenette mixes those with others."""
    if any(not file.picture and (file.base in MARKS or CLASS_TAR.search(file.name)) for file in files):
        return True
    official = {_home(file.folder) for file in files if VAL_NAME in file.name and _WNID.search(file.folder)}
    if not official:
        return False
    folders = {file.folder for file in files if file.picture and not file.base.startswith(VAL_NAME)}
    others = {_home(folder) for folder in folders if _WNID.search(folder)}
    return bool(others) and not all(split_of(home) for home in official - others)


def _home(folder: str) -> str:
    """The folder that the class folders are in."""
    return _WNID.split(folder)[0]


def _wnid(folder: str) -> str:
    return found[1] if (found := _WNID.search(folder)) else ""


def imagenet(files: list[File]) -> Reading:
    named = {file.base: file for file in files if not file.picture and file.base in {*MARKS, SYNSETS}}
    train, val, unlabelled = _unpacked(files)
    notes: list[str] = []
    # People keep the archives beside what they unpacked from them, and unpacking is often cut short.
    for tar in (file for file in files if not file.picture and CLASS_TAR.search(file.name)):
        folder = tar.name.removesuffix(".tar")
        train[_wnid(folder)] = _whole(train[_wnid(folder)], tar, folder + "/", notes)
    pictures = [file for files in train.values() for file in files]
    if TRAIN in named and len(pictures) < TRAIN_COUNT:
        pictures = _whole(pictures, named[TRAIN], "train/", notes)
    if VAL in named and len(val) < VAL_COUNT:
        val = _whole(val, named[VAL], "val/", notes)

    wnids = {folder: _wnid(folder) for folder in {file.folder for file in pictures + val}}
    answers, source = {}, "the folders' names"
    if not all(wnids[file.folder] for file in val):
        answers = _solution(named[SOLUTION]) if SOLUTION in named else _ground_truth(named, val)
        source += f", and {SOLUTION if SOLUTION in named else 'the devkit'} for validation"
    labels = [wnids[file.folder] or answers.get(file.stem, "") for file in val]
    if "" in labels:
        raise UserError(f"{SOLUTION} has no label for {val[labels.index('')].name}. Fetch it again.")

    notes = notes[:3] + left_out(unlabelled, "with no label, or there twice")
    if pictures and not val:
        notes.append(f"There are no validation images here. To use the official ones, add {VAL} and {DEVKIT}.")
    examples = [Example(file, wnid) for file in pictures if (wnid := wnids[file.folder])]
    listing = {"train": examples, "val": list(map(Example, val, labels))}
    return Reading({split: examples for split, examples in listing.items() if examples}, source, notes)


def _unpacked(files: list[File]) -> tuple[dict[str, list[File]], list[File], list[str]]:
    """The training pictures by class, the validation pictures, and the names of the rest."""
    by_folder = defaultdict(list)
    for file in files:
        if file.picture:
            by_folder[file.name.rpartition("/")[0]].append(file)
    train: dict[str, list[File]] = defaultdict(list)
    val: dict[str, File] = {}
    rest = []
    for folder, pictures in sorted(by_folder.items(), key=lambda item: not _wnid(item[0])):
        wnid, above = _wnid(folder), _home(folder).split("/")
        split = split_of(next(filter(is_plain_split, reversed(above)), above[-1]))
        known = {file.base for file in train.get(wnid, ())}
        for file in pictures:
            if VAL_NAME in file.base or split == "val":
                if val.setdefault(f"{wnid}/{file.stem}" if VAL_NAME not in file.base else file.stem, file) is not file:
                    rest.append(file.name)
            elif wnid and split != "test" and file.base not in known:
                train[wnid].append(file)
            else:
                rest.append(file.name)
    kept = {file.name for file in val.values()}
    return train, [file for file in files if file.name in kept], rest


def _whole(unpacked: list[File], archive: File, prefix: str, notes: list[str]) -> list[File]:
    """The unpacked pictures, unless their archive has more."""
    packed = [file for file in archive_files(archive, prefix) if file.picture]
    if 0 < len(unpacked) < len(packed):
        notes.append(half_unpacked(archive, len(unpacked), len(packed)))
    return packed if len(packed) > len(unpacked) else unpacked


def wnids_of(labels: list[str], pictures: list[File], names: list[str]) -> dict[str, str]:
    """The WNID of each label of ImageNet in shards, so that its classes are numbered as in any other form of it.

    `names` are the classes in their order, if the shards state them. Gives nothing for other data.
    """
    wnids = imagenet_classes()
    if len(names) == len(wnids) and names[0].startswith("tench") and names[-1].startswith("toilet"):
        return dict(zip(names, wnids, strict=True))
    present = set(labels) - {"", "-1"}
    if names or not all(label.isdecimal() for label in present):
        return {}
    found = zip(labels, (re.match(r"n\d{8}(?=_)", file.base) for file in pictures), strict=True)
    if pairs := {(label, wnid[0]) for label, wnid in found if wnid}:  # a training picture is named after its class
        one_to_one = len(pairs) == len(dict(pairs)) == len({wnid for _, wnid in pairs})
        return dict(pairs) if one_to_one and dict(pairs).keys() >= present else {}
    in_order = {str(i): wnid for i, wnid in enumerate(wnids)}
    return in_order if present == in_order.keys() and all(VAL_NAME in file.base for file in pictures) else {}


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
    meta, truth = named[SYNSETS].read(), named[TRUTH].read()
    try:
        synsets = loadmat(io.BytesIO(meta))["synsets"].flat
        wnids = {int(synset[0].item()): str(synset[1].item()) for synset in synsets}
        labels = [wnids[int(number)] for number in truth.split()]
    except MemoryError:
        raise
    except Exception as error:  # a damaged MATLAB file may raise anything
        raise UserError(f"ImageNet's devkit is damaged ({type(error).__name__}). Fetch {DEVKIT} again.") from error
    if len(labels) != len(val):
        raise UserError(
            f"The devkit labels {len(labels):,} validation images, but there are {len(val):,}. Fetch {VAL} again."
        )
    return dict(zip(sorted(file.stem for file in val), labels, strict=True))
