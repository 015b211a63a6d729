"""From what the user typed as DATA to a source: which files, and which layout they are in."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from alexnet_jax.config import Input
from alexnet_jax.console import note
from alexnet_jax.data.sources import cifar, imagenet, shapes, tfds
from alexnet_jax.data.sources.archives import ARCHIVE, archive_files
from alexnet_jax.data.sources.folders import class_folders
from alexnet_jax.data.sources.listing import SPLIT_NAMES, File, Reading, Source, disk_file, folder_files, some
from alexnet_jax.data.sources.tables import TABLE, NoLabels, from_tables
from alexnet_jax.errors import UserError

KINDS = "a folder, an archive, a CSV file, a pack, tfds:NAME, cifar10 or shapes"


def locate(data: str, input: Input = Input()) -> Source:  # noqa: B008 (it is frozen)
    built_in = data in ("shapes", "cifar10")
    if built_in and Path(data).is_dir():
        note(f"Using the folder {Path(data).absolute()}, not the built-in set of that name.")
        built_in = False
    if built_in and data == "shapes":
        return Source(
            data,
            xxhash.xxh3_64_hexdigest(Path(shapes.__file__).read_bytes()),
            lambda: Reading(shapes.shapes(), "the shapes that were drawn"),
        )
    if data.startswith("tfds:"):
        path = tfds.prepared_folder(data.removeprefix("tfds:"))
    elif built_in:
        path = cifar.download_cifar10()
    else:
        path = Path(data).expanduser()
    if not data or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where it may not look)
        raise UserError(f"No data at {data}. Give {KINDS}.")
    if path.is_dir() and (path / tfds.INFO).exists() and (path / "features.json").exists():
        return Source(data, _stamp(folder_files(path.resolve())), lambda: Reading(tfds.prepared_set(path), "TFDS"))

    files = _files(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    alone = None if path.is_dir() else path.name
    # Notes and logs may come and go without making the pack stale.
    stamp = _stamp([file for file in files if file.picture or file.name == alone or _may_matter(file)])
    choices = input.file_column, input.label_column, input.split_column, input.class_depth
    stamp = xxhash.xxh3_64_hexdigest(ascii((stamp, choices)).encode())
    return Source(data, stamp, partial(_listing, data, files, alone))


def _files(path: Path) -> list[File]:
    if path.is_dir():
        return folder_files(path)
    files = [disk_file(str(path), path.name)]
    if files[0].picture:
        raise UserError(f"{path} is a single picture. Give {KINDS}.")
    if TABLE.search(path.name):
        return files + [file for file in folder_files(path.parent) if file.picture]
    if path.name in (imagenet.TRAIN, imagenet.VAL):
        beside = [path.with_name(name) for name in (imagenet.VAL, imagenet.DEVKIT) if name != path.name]
        return files + [disk_file(str(other), other.name) for other in beside if other.exists()]
    return files


def _may_matter(file: File) -> bool:
    patterns = (ARCHIVE, TABLE, cifar.BATCH)
    return file.base in {*imagenet.MARKS, imagenet.SYNSETS} or any(p.search(file.name) for p in patterns)


def _stamp(files: list[File]) -> str:
    stamp = xxhash.xxh3_64()
    for file in files:
        with suppress(OSError):  # a broken link
            status = os.stat(str(file.content))  # noqa: PTH116 (twice as fast, and there may be millions)
            # The change time also notices a file that was replaced by one with the same size and date.
            stamp.update(ascii((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        stamp.update(ascii(file[:2]).encode())
    return stamp.hexdigest()


def _listing(data: str, files: list[File], alone: str | None) -> Reading:
    table_given = bool(alone and TABLE.search(alone))
    if not _is_imagenet(files) and not any(file.picture or cifar.BATCH.search(file.name) for file in files):
        files = _opened(files, None if table_given else alone)

    if _is_imagenet(files):
        listing = Reading(imagenet.imagenet(files), "ImageNet's folders and answers")
    elif any(cifar.BATCH.search(file.name) for file in files):
        listing = Reading(cifar.cifar(files), "CIFAR-10's batches")
    elif any(TABLE.search(file.name) for file in files):
        listing = _tables_or_folders(files, table_given)
    else:
        listing = class_folders(files)
    if not listing.splits:
        raise UserError(f"{data} has no labelled pictures. {_advice(files)}")
    return listing


def _is_imagenet(files: list[File]) -> bool:
    return any(file.base in imagenet.MARKS for file in files if not file.picture)


def _opened(files: list[File], alone: str | None) -> list[File]:
    """The files with archives replaced by what they hold: the only archive, or those named after splits."""
    archives = [file for file in files if file.name == alone or ARCHIVE.search(file.name)]
    others = [file for file in files if file not in archives]
    stems = [ARCHIVE.sub("", file.base) for file in archives]
    if len(archives) == 1:
        return others + archive_files(archives[0])
    if not all(stem.lower() in SPLIT_NAMES for stem in stems):
        raise UserError(f"There are several archives here: {some(f.name for f in archives)}. Give one of them.")
    return others + [file for a, stem in zip(archives, stems, strict=True) for file in archive_files(a, f"{stem}/")]


def _tables_or_folders(files: list[File], table_given: bool) -> Reading:
    folders = {file.name.rpartition("/")[0] for file in files if file.picture}
    names = {folder.rpartition("/")[2].lower() for folder in folders}
    maybe_classes = not table_given and len(names - {"", *SPLIT_NAMES}) > 1
    try:
        return from_tables(files, headed=maybe_classes)
    except NoLabels as refusal:
        if not maybe_classes:
            raise
        note(f"Labels come from the folders' names. {refusal}")
        return class_folders(files)


def _advice(files: list[File]) -> str:
    if prepared := [file.name.removesuffix(tfds.INFO) for file in files if file.base == tfds.INFO]:
        return f"Give tfds:NAME with TFDS_DATA_DIR set, or a TFDS set's own folder: {some(prepared)}."
    if any(".tfrecord" in file.base for file in files):
        return (
            f"It has TFRecord shards without the {tfds.INFO} that describes them. Give the pictures, "
            "or prepare the set with `tfds build NAME --file_format=array_record` and give tfds:NAME."
        )
    return "Put each class's pictures in a folder of its own, or add a CSV of file names and labels."
