"""Which of a folder's archives are part of the data."""

import re

from alexnet_jax.data.sources.archives import ARCHIVE, archive_files
from alexnet_jax.data.sources.listing import File, Unclear, some
from alexnet_jax.data.sources.naming import split_of, words


def opened(files: list[File], archives: list[File], notes: list[str]) -> tuple[list[File], list[str]]:
    """The files with what the data's archives hold, and the folders that stand for those archives if several."""
    pictures = [file for file in files if file.picture]
    stems = {archive: ARCHIVE.sub("", archive.name) for archive in archives}
    if not pictures and len(archives) == 1:
        return files + archive_files(archives[0]), []
    if not pictures:
        if not (all(map(split_of, stems.values())) or _are_numbered(list(stems.values()))):
            raise several_archives(archives)
        return files + [file for a, stem in stems.items() for file in archive_files(a, stem + "/")], [*stems.values()]

    by_split: dict[str, list[File]] = {}
    splits = {folder: split_of(folder) for folder in {file.folder for file in pictures}}
    for file in pictures:
        by_split.setdefault(splits[file.folder], []).append(file)
    added: list[File] = []
    replaced: set[str] = set()
    folders, passed_over = [], []
    for archive, stem in stems.items():
        split = split_of(stem)
        try:
            members = archive_files(archive, stem + "/" if split or len(archives) > 1 else "")
        except Unclear:
            members = []
        packed = [file for file in members if file.picture]
        twins = _unpacked_twins(packed, by_split.get(split, []) if split and any(by_split) else pictures, stem)
        if twins and all(twins):
            continue
        absent_split = split and split not in by_split and (any(by_split) or split != "train")
        outweighs = len(splits) < 2 and len(packed) > len(pictures)  # as it does a preview
        if any(twins) and _cut_short(twins):
            notes.append(half_unpacked(archive, sum(map(bool, twins)), len(packed)))
            replaced |= {twin.name for twin in twins if twin}
            added += _as_unpacked(packed, twins, stem)
        elif packed and not any(twins) and (absent_split or outweighs):
            added += members
            folders += [stem] * bool(split or len(archives) > 1)
        else:
            passed_over.append(archive.name)
    if passed_over:
        notes.append(f"Took no pictures from {some(passed_over, 3)}, but only unpacked ones.")
    return [file for file in files if file.name not in replaced] + added, folders


def half_unpacked(archive: File, unpacked: int, packed: int) -> str:
    return f"Read {archive.name} itself: only {unpacked:,} of its {packed:,} pictures are unpacked."


def several_archives(archives: list[File]) -> Unclear:
    names = [archive.name for archive in archives]
    return Unclear(f"There are several archives here: {some(names)}. Give one of them, or unpack them.")


def _are_numbered(stems: list[str]) -> bool:
    """Whether these are shards: numbered, and named alike within each split."""
    names = {(split_of(stem), words(stem.rpartition("/")[2])) for stem in stems}
    return all(re.search(r"\d", stem) for stem in stems) and len([1 for split, _ in names if not split]) < 2


def _unpacked_twins(packed: list[File], unpacked: list[File], stem: str) -> list[File | None]:
    """For each of an archive's pictures, the unpacked one whose path ends with its own."""
    paths = [file.name.removeprefix(stem + "/") for file in packed]
    wanted = set(paths)
    found: dict[str, File] = {}
    depths = {path.count("/") + 1 for path in wanted}
    for file in unpacked:
        parts = file.name.split("/")
        found |= {path: file for depth in depths if (path := "/".join(parts[-depth:])) in wanted}
    return [found.get(path) for path in paths]


def _cut_short(twins: list[File | None]) -> bool:
    """Unpacking that stopped lacks the archive's end. Other gaps are pictures that someone chose to delete."""
    return not any(twins[twins.index(None) :])


def _as_unpacked(packed: list[File], twins: list[File | None], stem: str) -> list[File]:
    """An archive's pictures under the names that unpacking was giving them."""
    paths = [file.name.removeprefix(stem + "/") for file in packed]
    place = twins[0].name.removesuffix(paths[0]) if twins[0] else ""
    return [file._replace(name=place + path) for file, path in zip(packed, paths, strict=True)]
