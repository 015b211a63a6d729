"""One folder for each class, perhaps inside train/, val/ and test/, perhaps inside a wrapping folder."""

from collections import defaultdict

from alexnet_jax.data.sources.listing import (
    SPLIT_NAMES,
    Example,
    File,
    Listing,
    Reading,
    composed,
    some,
    split_among,
    words,
)
from alexnet_jax.errors import UserError

CALTECH_STRAYS = "056.dog/greg/"  # someone's working folder, shipped inside Caltech-256


def class_folders(files: list[File]) -> Reading:
    pictures = [file for file in files if file.picture and CALTECH_STRAYS not in file.name]
    depth, folders = 0, _by_folder(pictures, 0)
    while len(folders) == 1 and not _splits(folders, depth):
        inner = _by_folder(pictures, depth + 1)
        if not inner:
            break
        depth, folders = depth + 1, inner

    listing: Listing = defaultdict(list)
    if splits := _splits(folders, depth):
        for name, split in splits.items():
            doubled = list(_by_folder(folders[name], depth + 1)) == [name]  # train/train/, from unzipping
            listing[split] += _labelled(folders[name], depth + 1 + doubled)
    else:
        listing["train"] = _labelled(pictures, depth)

    used = {example.file.name for examples in listing.values() for example in examples}
    left_out = []
    if used and (unused := [file.name for file in pictures if file.name not in used]):
        left_out.append(f"Left out, as they are in no class folder of the data: {some(unused)}.")
    return Reading({split: examples for split, examples in listing.items() if examples}, "the folders' names", left_out)


def _by_folder(files: list[File], depth: int) -> dict[str, list[File]]:
    """The files grouped by the folder they are in at this depth. Those that lie higher are dropped."""
    folders = defaultdict(list)
    for file in files:
        if len(parts := file.name.split("/")) > depth + 1:
            folders[parts[depth]].append(file)
    return folders


def _labelled(files: list[File], depth: int) -> list[Example]:
    labels = {name: composed(name) for name in _by_folder(files, depth)}
    inside = (file for file in files if file.name.count("/") > depth)
    return [Example(file, labels[file.name.split("/")[depth]]) for file in inside]


def _splits(folders: dict[str, list[File]], depth: int) -> dict[str, str]:
    """The split that each of these folders is. They may be classes instead: a train is also a vehicle."""
    nested = [name for name, files in folders.items() if all(f.name.count("/") > depth + 1 for f in files)]
    hinted = {name: split for name in nested if (split := split_among(words(name)))}
    if len(set(hinted.values())) > 1 and len(hinted) == len(nested):  # such as training_set/ and test_set/
        return hinted
    named = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    if len(named) == len(folders) or (len(named) > 1 and any(_by_folder(folders[n], depth + 1) for n in named)):
        return named
    if unclear := [name for name in named if name in nested]:
        raise UserError(
            f"It is unclear whether {unclear[0]}/ is a split or a class, beside "
            f"{some(name + '/' for name in folders if name not in unclear)}. "
            "Give that folder itself as the data, or name the others val and test, or rename it."
        )
    return {}
