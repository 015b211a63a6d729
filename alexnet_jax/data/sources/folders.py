"""What the folders say: which are classes, which are splits, and which hold copies or masks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from alexnet_jax.data.sources import naming
from alexnet_jax.data.sources.listing import File, Unclear, composed, some
from alexnet_jax.data.sources.naming import is_date, is_filler, is_held_out, is_plain_split, subject, words
from alexnet_jax.errors import UserError

ABBREVIATED_SPLIT = re.compile(r"tra?i?n?|te?s?t?|va?l?i?d?", re.IGNORECASE)


@dataclass(eq=False)
class Folder:
    """A folder that has pictures in it or below it."""

    path: str = ""  # as `File.folder` has it
    pictures: list[File] = field(default_factory=list)  # those directly in it
    children: dict[str, "Folder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def depth(self) -> int:
        return self.path.count("/") + bool(self.path)

    def walk(self) -> Iterator["Folder"]:
        waiting = [self]
        while waiting:
            yield (folder := waiting.pop())
            waiting.extend(reversed(folder.children.values()))

    def contents(self) -> dict[str, File]:
        """Every picture in it or below it, by its path from here."""
        return {file.name.removeprefix(self.path + "/"): file for folder in self.walk() for file in folder.pictures}

    def count(self) -> int:
        return sum(len(folder.pictures) for folder in self.walk())

    def unwrapped(self, classes: Collection[str] = ()) -> "Folder":
        """The folder that is reached by going into only children, for as long as they may be mere wrappers."""
        folder = self
        while len(folder.children) == 1:
            (child,) = folder.children.values()
            is_class = composed(child.name) in classes and len(child.children.keys() & classes) < 2
            if not child.children or is_class:
                break
            folder = child
        return folder

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The names of its sub-folders that could be classes."""
        names = self.unwrapped().children
        return frozenset(name for name in names if not (is_date(name) or is_filler(name) or is_held_out(name)))


def folder_tree(pictures: list[File]) -> Folder:
    by_folder = defaultdict(list)
    for file in pictures:
        by_folder[file.name.rpartition("/")[0]].append(file)
    root = Folder()
    for path, files in by_folder.items():
        folder = root
        for name in path.split("/") if path else ():
            if name not in folder.children:
                folder.children[name] = Folder(f"{folder.path}/{name}".removeprefix("/"))
            folder = folder.children[name]
        folder.pictures = files
    return root


def classes_at(root: Folder, depth: int) -> list[Folder]:
    if not (classes := [folder for folder in root.walk() if folder.depth == depth > 0]):
        deepest = max(folder.depth for folder in root.walk())
        raise UserError(f"--input.class-depth {depth} finds no folder: pictures lie at most {deepest} folders down.")
    return classes


def find_classes(root: Folder, copies: list[Folder], in_split: bool = False) -> list[Folder]:
    """The folders that are classes, or none. Those that only repeat others are moved from the tree to `copies`."""
    level = root.unwrapped()
    splits = split_folders(level)
    if splits and (not in_split or any(level.children[name].kinds for name in splits)):
        return _classes_of_splits(level, splits, copies)
    if repeats := [child for child in level.children.values() if _is_copy(child, level)]:
        copies.extend(level.children.pop(child.name) for child in repeats)
        return find_classes(root, copies, in_split)
    if all(map(is_filler, level.children)):
        _check_alike(level)
        return []
    _check_beside(level, in_split)
    _check_alike(level)
    return list(level.children.values())


def split_folders(folder: Folder) -> dict[str, str]:
    """The split that each of its children is. A name alone proves little: a train is also a vehicle."""
    named, children = naming.splits_of(folder.children), folder.children

    def confirms(one: str, other: str) -> bool:
        if named[one] == named[other]:
            return False
        no_rival = is_plain_split(other) or all(name in named for name, child in children.items() if child.children)
        return subject(one) == subject(other) or (no_rival and bool(children[one].kinds & children[other].kinds))

    sure = {n: split for n, split in named.items() if is_plain_split(n) or any(confirms(n, o) for o in named)}
    return sure if len(set(sure.values())) > 1 else {}


def _classes_of_splits(level: Folder, splits: dict[str, str], copies: list[Folder]) -> list[Folder]:
    """The training split shows which names are classes. Another may have only one of them, or no labels."""
    nested = [name for name in splits if level.children[name].children]
    if len(nested) == 1:  # such as bus/2023/ and train/2023/ beside test/
        lone = level.children[nested[0]]
        alike = [c for c in level.children.values() if c.children.keys() == lone.children.keys() and c is not lone]
        if len(alike) > (len(lone.kinds) > 1):
            raise _unclear(level, f"{lone.path}/ is a split or a class", lone)
    classes: list[Folder] = []
    for name in sorted(splits, key=lambda name: splits[name] != "train"):
        known = {composed(folder.name) for folder in classes}
        inner = level.children[name].unwrapped(known)
        if any(composed(child) in known for child in inner.children):
            classes += inner.children.values()
        elif not known:
            repeated = any(
                level.children[o].unwrapped().children.keys() == inner.children.keys() for o in splits if o != name
            )
            # Names such as part1/ and part2/ are classes after all, if another split has them too.
            parts = list(inner.children.values()) if repeated and len(inner.children) > 1 else []
            classes += find_classes(inner, copies, in_split=True) or parts
        elif len(inner.children) > 1 and not all(map(is_filler, inner.children)):
            classes += inner.children.values()
        elif splits[name] == "train":
            classes += [child for child in inner.children.values() if subject(child.name) != subject(name)]
    return classes


def _is_copy(folder: Folder, level: Folder) -> bool:
    """Whether it repeats its siblings, as `flowers/rose/` beside `rose/`, or one of them, as `rose - Copy/`."""
    name, siblings = folder.name, level.children
    inner = folder.unwrapped(siblings)
    if inner.children and inner.children.keys() <= siblings.keys() and _repeats(inner, level):
        return True
    cuts = [match.start() for match in re.finditer(r"[\W_]", name)]
    originals = [part for cut in cuts for part in (name[:cut], name[cut + 1 :])]
    if len(siblings) <= 3 and len(folder.kinds) > 1:  # such as data/ and backup/
        originals += [other for other in siblings if (len(other), other) < (len(name), name)]
    return any(other in siblings and _repeats(folder.unwrapped(), siblings[other].unwrapped()) for other in originals)


def _repeats(copy: Folder, original: Folder) -> bool:
    """Whether each of its pictures is in the other by name, and a sample of them by content too."""
    originals = original.contents()
    pairs = [(file, originals.get(path)) for path, file in copy.contents().items()]
    if not all(twin and twin.size == file.size for file, twin in pairs):
        return False
    return all(twin and file.read() == twin.read() for file, twin in pairs[:: 1 + len(pairs) // 8])


def _check_beside(level: Folder, in_split: bool) -> None:
    """Refuse to take as a class a folder that is unlike the others."""
    children = level.children
    if len(children) < 2:
        return
    branching = [child for child in children.values() if len(child.kinds) > 1]
    for name, child in children.items():
        inner = child.unwrapped()
        if any(len(inner.children[split].kinds) > 1 for split in split_folders(inner)):
            raise _unclear(level, f"{child.path}/ is a class or a whole data set, with its own splits", child)
        repeated = child.kinds & children.keys() - {name}
        if len(repeated) >= min(2, len(children) - 1) and not name.isdigit():
            raise _unclear(level, f"{child.path}/ is a class or more of the data, as it has {min(repeated)}/", child)
        stray = len(children) > 2 and (
            is_held_out(name) or re.fullmatch(r"unlabell?ed|unsorted|pred(ict(ions?)?)?", name.lower())
        )
        if not in_split and (stray or (is_plain_split(name) and child in branching)):
            raise _unclear(level, f"{child.path}/ is a split or a class", child)
        if branching == [child] and not child.pictures:
            others = sum(other.count() for other in children.values() if other is not child)
            if is_filler(name) or others * len(child.kinds) < child.count():
                raise _unclear(level, f"{child.path}/ is a class or holds the classes", child)


def _check_alike(level: Folder) -> None:
    """Refuse folders with the same sub-folders, where those are as likely to be the classes."""
    branching = [child for child in level.children.values() if len(child.kinds) > 1]
    shared = frozenset.intersection(*(child.kinds for child in branching)) if len(branching) > 1 else frozenset()
    if len(shared) < 2 or 2 * len(branching) < len(level.children):
        return
    if any(split_folders(child.unwrapped()) for child in branching):
        return
    # cat/ and dog/ may each have indoor/ and outdoor/, so something else must speak against the outer folders too.
    sizes = sorted(child.count() for child in branching)
    like_splits = sizes[-1] >= 2 * sizes[0] and len(branching) <= max(3, len(shared))
    like_splits |= sum(bool(ABBREVIATED_SPLIT.fullmatch(name)) for name in level.children) > 1
    like_batches = any(map(is_filler, level.children)) or all(map(is_date, level.children))
    in_series = _numbered(level.children) and len(branching[0].name) > 2  # day1/ and day2/, or patients' numbers
    counted = _numbered(shared) and words(min(shared)) and not naming.names_labels(min(shared))  # view1/ and view2/
    if like_splits or like_batches or (not counted and (in_series or len(shared) > len(branching))):
        inner = branching[0].unwrapped()
        raise Unclear(
            f"The classes could be {_listed(level.children)} (--input.class-depth {level.depth + 1}) or the "
            f"{_listed(sorted(shared))} inside them (--input.class-depth {inner.depth + 1}). "
            "If the outer folders are splits, name them train, val and test."
        )


def _numbered(names: Collection[str]) -> bool:
    """Whether the names differ only in their digits."""
    return len({words(name) for name in names}) == 1


def _unclear(level: Folder, question: str, folder: Folder) -> Unclear:
    others = [name for name in level.children if name != folder.name]
    return Unclear(
        f"It is unclear whether {question}, beside {_listed(others)}. Give that folder itself as the data, move it "
        f"away, or name the splits train, val and test. --input.class-depth {level.depth + 1} makes it a class."
    )


def _listed(names: Collection[str]) -> str:
    return some((name + "/" for name in names), 3)
