"""From what the user typed as DATA to a source: which files, and which format they are in."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import xxhash

from alexnet_jax.config import Input
from alexnet_jax.console import note
from alexnet_jax.data.sources import cifar, imagenet, parquet, shapes, shards, tfds, unpacking
from alexnet_jax.data.sources.archives import ARCHIVE
from alexnet_jax.data.sources.listing import (
    CHOICE_FIELDS,
    File,
    Reading,
    Source,
    disk_file,
    folder_files,
    left_out,
    refuse_choices,
    some,
)
from alexnet_jax.data.sources.meaning import meaning
from alexnet_jax.data.sources.naming import split_of
from alexnet_jax.data.sources.tables import table_files
from alexnet_jax.errors import UserError

KINDS = "a folder, an archive, a table, a Parquet file, a pack, tfds:NAME, cifar10 or shapes"
CALTECH_STRAYS = "056.dog/greg/"  # someone's working folder, shipped inside Caltech-256
UNREAD_TABLES = (".xlsx", ".xls", ".ods", ".mat")


def locate(data: str, input: Input = Input()) -> Source:  # noqa: B008 (it is frozen)
    """The source that DATA names. Of `input`, only the fields that name columns and the classes' depth matter."""
    built_in = data in ("shapes", "cifar10")
    if built_in and Path(data).is_dir():
        note(f"Using the folder {Path(data).absolute()}, not the built-in set of that name.")
        built_in = False
    if built_in:
        refuse_choices(input, f"{data} has its own labels and splits")
    if built_in and data == "shapes":
        stamp = xxhash.xxh3_64_hexdigest(Path(shapes.__file__).read_bytes())
        return Source(data, stamp, lambda: Reading(shapes.shapes(), "the shapes that were drawn"))
    if data.startswith("tfds:"):
        path = tfds.prepared_folder(data.removeprefix("tfds:"))
    elif built_in:
        path = cifar.download_cifar10()
    else:
        path = Path(data).expanduser()
    if not data or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises where it may not look)
        raise UserError(f"No data at {data}. Give {KINDS}.")
    if path.is_dir() and (path / tfds.INFO).exists() and (path / "features.json").exists():
        refuse_choices(input, "a TFDS set has its own splits, and no folders", ("split_column", "class_depth"))
        return Source(data, _stamp(folder_files(path.resolve()), input), partial(tfds.prepared_set, path, input))

    alone = None if path.is_dir() else disk_file(str(path.parent.resolve() / path.name), path.name)
    files = _with_companions(alone) if alone else folder_files(path.resolve())
    tables = table_files(files)
    # Notes and logs may come and go without making the pack stale.
    named = {file.name for file in tables}
    evidence = [file for file in files if file.picture or file is alone or file.name in named or _may_matter(file)]
    if shards.is_web_dataset(files, tars=0):  # unpacked
        evidence += chain.from_iterable(shards.sample_fields(files).values())
    return Source(data, _stamp(evidence, input), partial(_read, data, files, tables, alone, input))


def _with_companions(file: File) -> list[File]:
    """A file that was given as the data, and those beside it that it needs."""
    path = Path(str(file.content))
    if file.picture:
        raise UserError(f"{path} is a single picture. Give {KINDS}.")
    if table_files([file]) and not (parquet.is_parquet(file) and parquet.picture_columns(file)):
        return [file] + [other for other in folder_files(path.parent) if other.picture]
    if path.name in (imagenet.TRAIN, imagenet.VAL):
        beside = [path.with_name(name) for name in (imagenet.VAL, imagenet.DEVKIT) if name != path.name]
        return [file] + [disk_file(str(other), other.name) for other in beside if other.exists()]
    return [file]


def _may_matter(file: File) -> bool:
    patterns = (ARCHIVE, cifar.BATCH)
    return file.base in {*imagenet.MARKS, imagenet.SYNSETS} or any(p.search(file.name) for p in patterns)


def _stamp(files: list[File], input: Input) -> str:
    stamp = xxhash.xxh3_64(ascii([getattr(input, field) for field in CHOICE_FIELDS]).encode())
    for file in files:
        with suppress(OSError):  # a broken link
            status = os.stat(str(file.content))  # noqa: PTH116 (twice as fast, and there may be millions)
            # The change time also notices a file that was replaced by one with the same size and date.
            stamp.update(ascii((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        stamp.update(ascii(file[:2]).encode())
    return stamp.hexdigest()


def _read(data: str, files: list[File], tables: list[File], alone: File | None, input: Input) -> Reading:
    notes: list[str] = []
    stems: list[str] = []  # the folders that stand for archives
    others = [file for file in files if not file.picture]
    archives = [file for file in others if ARCHIVE.search(file.name) or (file is alone and file not in tables)]
    if archives and not imagenet.is_imagenet(files) and not any(cifar.BATCH.search(file.name) for file in others):
        files, stems = unpacking.opened(files, archives, notes)
        tables, others = table_files(files), [file for file in files if not file.picture]
    pictures = [file for file in files if file.picture and CALTECH_STRAYS not in file.name]
    parquets = [file for file in tables if parquet.is_parquet(file) and parquet.picture_columns(file)]
    packed = any(callable(file.content) for file in pictures)
    tars = sum(not file.name.lower().endswith(".zip") for file in archives) if packed else 0

    if any(cifar.BATCH.search(file.name) for file in others):
        refuse_choices(input, "CIFAR-10 has its own labels and splits")
        reading = Reading(cifar.cifar(others), "CIFAR-10's batches")
    elif parquets and len(pictures) <= sum(map(parquet.row_count, parquets)):
        reading = shards.parquet_shards(parquets, input)
        notes += left_out((file.name for file in pictures), "outside the shards")
    elif input.class_depth is None and shards.is_web_dataset(files, tars):
        reading = shards.web_dataset(files, stems, input)
    elif imagenet.is_imagenet(files):
        refuse_choices(input, "ImageNet has its own labels and splits")
        reading = imagenet.imagenet(files)
    elif len(stems) > 1 and not (tables or all(map(split_of, stems)) or input.class_depth):
        raise unpacking.several_archives(archives)  # or the shards would be the classes
    else:
        reading = meaning(pictures, [file for file in tables if file not in parquets], input, alone in tables)
        if unread := [file.name for file in others if file.name.lower().endswith(UNREAD_TABLES) or file in parquets]:
            notes.append(f"Did not read {some(unread, 3)}.")
    if not reading.splits:
        raise UserError(f"{data} has no labelled pictures. {_advice(others)}")
    return replace(reading, left_out=notes + reading.left_out)


def _advice(files: list[File]) -> str:
    if prepared := [file.name.removesuffix(tfds.INFO) for file in files if file.base == tfds.INFO]:
        if any(file.name.endswith(".arrow") for file in files):
            return "It is in the Arrow files of Hugging Face's `datasets`. Write each split with `to_parquet`."
        return f"Give tfds:NAME with TFDS_DATA_DIR set, or a TFDS set's own folder: {some(prepared)}."
    if any(".tfrecord" in file.base for file in files):
        return f"It has TFRecord shards without the {tfds.INFO} that describes them. Give the pictures, or tfds:NAME."
    if unread := [file.name for file in files if file.name.lower().endswith(UNREAD_TABLES)]:
        return f"If the labels are in {some(unread, 3)}, save them as CSV UTF-8."
    return (
        "Put each class's pictures in a folder of its own, or add a CSV of file names and labels: labels are never "
        "taken from file names. If the folders are the classes as they are, give --input.class-depth."
    )
