"""Segmentation masks and thumbnails, which lie among the pictures that they were made from."""

import re
from collections.abc import Iterator

from alexnet_jax.data.images import read_image
from alexnet_jax.data.sources.folders import Folder
from alexnet_jax.data.sources.listing import File
from alexnet_jax.data.sources.naming import MASK_WORDS, is_filler, words
from alexnet_jax.errors import UserError

MASK_COLOURS = 16  # at most
_ENDING = re.compile(rf"[ _.-]({'|'.join(sorted(MASK_WORDS))})([\W_]*\d+)?$", re.IGNORECASE)


def take_mask_folders(root: Folder) -> list[Folder]:
    """Remove from the tree, and return, the likes of `masks/` beside `images/`. Beside `hats/` it is a class."""
    taken = []
    for folder in root.walk():
        for name in filter(_is_mask_name, list(folder.children)):
            originals = (child for child in folder.children.values() if is_filler(child.name))
            if any(_are_masks(folder.children[name], other, True) for other in originals):
                taken.append(folder.children.pop(name))
    return taken


def masks_in(classes: list[Folder]) -> Iterator[File]:
    """The masks inside class folders: in a sub-folder of their own, or named as `7_mask.png` beside `7.png`."""
    verdicts: dict[str, bool] = {}  # by the sub-folder's name, so that only a few pictures are ever decoded
    everywhere = frozenset.intersection(*(frozenset(c.children) for c in classes)) if classes else frozenset()
    for folder in (folder for top in classes for folder in top.walk()):
        yield from _named_as_masks(folder.pictures)
        if not folder.children or len(folder.children) > 4:
            continue
        own = [Folder(folder.path, folder.pictures)] if folder.pictures else []
        for name, child in folder.children.items():
            if name not in verdicts and (name in everywhere or (own and _is_mask_name(name))):
                others = own + [other for other in folder.children.values() if other is not child]
                verdicts[name] = any(
                    _are_masks(child, other, other in own or is_filler(other.name)) for other in others
                )
            if verdicts.get(name):
                yield from child.contents().values()


def _is_mask_name(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name)) and {"no", "not", "with", "without"}.isdisjoint(words(name))


def _named_as_masks(pictures: list[File]) -> list[File]:
    names = "".join([file.name for file in pictures]).lower()
    if not any(word + "." in names or word + "_" in names for word in MASK_WORDS):  # a quick way to rule them out
        return []
    stems = {file.stem for file in pictures}
    return [file for file in pictures if (end := _ENDING.search(file.stem)) and file.stem[: end.start()] in stems]


def _are_masks(masks: Folder, pictures: Folder, beside_originals: bool) -> bool:
    """Whether there is about one for each picture, and names or colours agree: `mask/` may show people in masks.

    `beside_originals`: the other folder's name says nothing of its pictures, as with `images/`.
    """
    stems = {file.stem for file in pictures.contents().values()}
    by_name = sum(_ENDING.sub("", file.stem) in stems for file in masks.contents().values()) >= 0.8 * masks.count()
    if not by_name and masks.count() != pictures.count():
        return False
    if by_name and beside_originals and _is_mask_name(masks.name):
        return True
    return _few_colours(masks) is True and _few_colours(pictures) is False


def _few_colours(folder: Folder) -> bool | None:
    """Whether its first picture has as few colours as a mask. None if that picture is damaged."""
    content = next(iter(folder.contents().values())).read()
    try:
        return read_image(content).getcolors(MASK_COLOURS) is not None
    except UserError:
        return None
