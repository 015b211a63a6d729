"""The class and the split that the folders alone would give each picture."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from alexnet_jax.data.sources import masks
from alexnet_jax.data.sources.folders import Folder, classes_at, find_classes, folder_tree, split_folders
from alexnet_jax.data.sources.listing import File, Unclear, composed, left_out
from alexnet_jax.data.sources.naming import SPLIT_WORDS, is_held_out, plain_label, split_of


class Home(NamedTuple):
    """What a folder says of the pictures directly in it. Either may be ""."""

    split: str
    label: str


class Folders:
    """A source as its folders tell it, without the pictures that are only copies or masks."""

    def __init__(self, pictures: list[File], class_depth: int | None) -> None:
        self.root = root = folder_tree(pictures)
        self.doubt: Unclear | None = None  # why there are no classes, though there may be
        mask_folders = masks.take_mask_folders(root)
        copy_folders: list[Folder] = []
        try:
            classes = find_classes(root, copy_folders) if class_depth is None else classes_at(root, class_depth)
        except Unclear as doubt:
            self.doubt, classes = doubt, []

        copies = [file.name for folder in copy_folders for file in folder.contents().values()]
        derived = [file.name for file in chain(masks.masks_in(classes), *(f.contents().values() for f in mask_folders))]
        self.notes = left_out(copies, "in a second copy of the folders") + left_out(derived, "of masks or thumbnails")
        dropped = {*copies, *derived}
        self.pictures = [file for file in pictures if file.name not in dropped] if dropped else pictures

        # The training folders say what the classes are, and how to spell them: `test/Cat` is `train/cat`.
        found = homes(root, classes)
        training = {home.label for home in found.values() if home.split in ("", "train")} - {""}
        self.classes = training or {home.label for home in found.values()} - {""}
        counts = Counter(map(plain_label, self.classes))
        self.spelled = {plain: label for label in self.classes if counts[plain := plain_label(label)] == 1}
        self.homes = {
            path: Home(split, self.spelled.get(plain_label(label), label)) for path, (split, label) in found.items()
        }

    def have_splits(self) -> bool:
        return len({home.split for home in self.homes.values()} - {""}) > 1

    def class_of(self, file: File) -> str:
        return label if (label := self.homes[file.folder].label) in self.classes else ""

    def mostly_among(self, names: set[str]) -> bool:
        """Whether half of the pictures that the folders would have us train on have one of these names."""
        paths = {path for path, home in self.homes.items() if home.label or not self.classes}
        training = {path for path in paths if self.homes[path].split in ("", "train")} or paths
        among = [file.name in names for file in self.pictures if file.folder in training] if names else [False]
        return 2 * sum(among) >= len(among)


def homes(root: Folder, classes: list[Folder]) -> dict[str, Home]:
    """The split and the class of each folder, by path. Splits may lie above the classes or inside them."""
    found, waiting, is_class = {}, [(root, Home("", ""))], set(classes)
    while waiting:
        folder, home = waiting.pop()
        found[folder.path] = home
        splits, wraps = split_folders(folder), len(folder.children) == 1 and not home.label
        for name, child in folder.children.items():
            # With no other split beside it, a folder's name must leave no doubt.
            exact = name.lower() in SPLIT_WORDS and (wraps or not classes)
            alone = (exact or (is_held_out(name) and not wraps)) and home.split in ("", "train")
            split = splits.get(name) or (split_of(name) if alone else home.split)
            waiting.append((child, Home(home.split, composed(name)) if child in is_class else Home(split, home.label)))
    return found
