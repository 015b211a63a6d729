"""Shards, in which each picture lies beside its own label: Hugging Face's Parquet files, and WebDataset."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from alexnet_jax.config import Input
from alexnet_jax.data.sources import imagenet, parquet
from alexnet_jax.data.sources.columns import Columns, check_column_flags
from alexnet_jax.data.sources.folders import folder_tree
from alexnet_jax.data.sources.homes import homes
from alexnet_jax.data.sources.labels import checked_classes
from alexnet_jax.data.sources.listing import Example, File, Reading, left_out, refuse_choices, some, without_suffix
from alexnet_jax.data.sources.naming import LABEL_HEADS, names_labels, split_of, splits_of
from alexnet_jax.data.sources.tables import Table, from_records, parse_json
from alexnet_jax.errors import UserError

LABEL_SUFFIXES = ("cls", *LABEL_HEADS)
FIELD_SUFFIXES = (*LABEL_SUFFIXES, "json", "txt", "split")
UNLABELLED = ("", "-1")  # test labels that are kept secret are -1
SERIES = re.compile(r"(.*?)\d+-of-(\d+)")
TYPICAL_SIZE = 2**17  # bytes of a picture, whose own size Parquet does not tell without reading it


def parquet_shards(shards: list[File], input: Input) -> Reading:
    cursor = parquet.Cursor()
    pictures: list[File] = []
    origins: list[str] = []

    def records() -> Iterator[dict[str, Any]]:
        for shard in shards:
            path = parquet.choose_pictures(shard, input)
            read = partial(cursor.read, shard, path)
            for row, record in enumerate(parquet.records(shard)):
                own_name = (record.pop(path.removesuffix(".bytes"), None) or {}).get("path") or ""
                name = f"{shard.name}/{row:06d}/{posixpath.basename(str(own_name))}".removesuffix("/")
                pictures.append(File(name, partial(read, row), TYPICAL_SIZE))
                origins.append(shard.name)
                yield record

    table = from_records(_summary([shard.name for shard in shards]), enumerate(records(), 1))
    return _reading(replace(table, class_columns=parquet.class_names(shards[0])), pictures, origins, input)


def sample_fields(files: list[File], suffixes: tuple[str, ...] = FIELD_SUFFIXES) -> dict[str, list[File]]:
    """The likes of `7.cls` beside `7.jpg`, by the name that they share. Nothing, if few pictures have one."""
    fields = defaultdict(list)
    for file in files:
        if not file.picture and file.name.rpartition(".")[2].lower() in suffixes:
            fields[without_suffix(file.name)].append(file)
    have = [without_suffix(file.name) in fields for file in files if file.picture] if fields else []
    return fields if 3 * sum(have) >= len(have) > 0 else {}


def is_web_dataset(files: list[File], tars: int) -> bool:
    """Whether the pictures' own fields label them. JSON and text count only in tars, as class folders have notes."""
    if sample_fields(files, LABEL_SUFFIXES):
        return True
    if not (tars and (fields := sample_fields(files))):
        return False
    first = next(fields[key] for file in files if file.picture and (key := without_suffix(file.name)) in fields)
    return len({file.folder for file in files if file.picture}) <= tars or any(map(names_labels, _record(first)))


def web_dataset(files: list[File], shards: list[str], input: Input) -> Reading:
    """`shards` are the folders that stand for the tars, if there are several."""
    fields, pictures = sample_fields(files), [file for file in files if file.picture]
    suffixes = dict.fromkeys(file.name.rpartition(".")[2] for file in pictures)
    if input.file_column in suffixes:
        pictures = [file for file in pictures if file.name.endswith(f".{input.file_column}")]
    elif input.file_column is not None or len({without_suffix(file.name) for file in pictures}) < len(pictures):
        raise UserError(f"The samples have pictures of the kinds {some(suffixes)}. Choose with --input.file-column.")
    records = (_record(fields.pop(without_suffix(file.name), [])) for file in pictures)
    table = from_records(_summary(shards) if shards else "the samples", enumerate(records, 1))

    # A picture's shard names its split, or else a folder in its key does.
    stems, by_name = set(shards), homes(folder_tree(pictures), [])
    origins = {folder: next((path for path in _above(folder) if path in stems), "") for folder in by_name}
    if not any(map(split_of, shards)) and len({home.split for home in by_name.values()} - {""}) > 1:
        origins = {folder: home.split or "train" for folder, home in by_name.items()}
    return _reading(table, pictures, [origins[file.folder] for file in pictures], input)


def _above(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _record(fields: list[File]) -> dict[str, Any]:
    """A sample's fields by extension, and those inside its JSON by their own names."""
    record: dict[str, Any] = {}
    for file in fields:
        suffix, text = file.name.rpartition(".")[2].lower(), file.read().decode("utf-8-sig", errors="replace")
        value = parse_json(text, file.name) if suffix == "json" else text
        record |= value if isinstance(value, dict) else {suffix: value}
    return record


def _summary(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more shards" if names[2:] else " and 1 more shard" * len(names[1:]))


def _reading(table: Table, pictures: list[File], origins: list[str], input: Input) -> Reading:
    """The pictures are the table's rows. `origins` has the name of each one's shard."""
    refuse_choices(input, "the labels are in the shards, not in folders", ["class_depth"])
    check_column_flags([table], input, ("label_column", "split_column"))
    columns = Columns(table, range(len(pictures)), None, input)
    if not (labels := columns.labels()):
        raise UserError(f"There are no labels in {table.name}. Choose a classification set.")
    by_row = columns.splits(columns.found)
    if not by_row and input.split_column == "" and not columns.split_columns:
        refuse_choices(input, "the shards have no column of splits", ["split_column"])
    by_shard, notes = _shard_splits(list(dict.fromkeys(origins)), by_column=bool(by_row))

    places = {label: pictures[row].name for row, label in reversed(list(enumerate(labels.cells)))}
    names = table.class_columns.get(labels.heading, [])
    typed = {label: place for label, place in places.items() if label not in UNLABELLED}
    classes = {label: label for label in typed} if names else checked_classes(typed, input.label_column is not None)
    if wnids := imagenet.wnids_of(labels.cells, pictures, names):
        classes = {label: wnids.get(label, label) for label in typed}
    elif "-1" in places and not names and places.keys() - {""} == {"-1", "1"}:
        classes["-1"] = "-1"  # the two classes of a binary task

    listing, unlabelled = defaultdict(list), []
    for row, (file, origin, label) in enumerate(zip(pictures, origins, labels.cells, strict=True)):
        if label not in classes:
            unlabelled.append(file.name)
        elif origin in by_shard:
            listing[by_row.get(row) or by_shard[origin]].append(Example(file, classes[label]))
    source = f"{labels} of {table.name}" + ", as ImageNet's WNIDs" * bool(wnids)
    return Reading(dict(listing), source, notes + left_out(unlabelled, "with no label"))


def _shard_splits(shards: list[str], by_column: bool) -> tuple[dict[str, str], list[str]]:
    """The split of each shard that is used, by its own name or else by its folder's, and what there is to say."""
    named = {
        shard: base if split_of(base := shard.rpartition("/")[2]) else shard.rpartition("/")[0] for shard in shards
    }
    by_name = splits_of(named.values())
    splits = {shard: by_name.get(name, "") for shard, name in named.items()}
    notes = []
    if "train" in splits.values() and not by_column and (others := [shard for shard in shards if not splits[shard]]):
        notes.append(f"Left out the shards of no known split: {some(others, 3)}.")
        splits = {shard: split for shard, split in splits.items() if split}

    splits = {shard: split or "train" for shard, split in splits.items()}
    series = Counter((found[1], int(found[2]), splits[found.string]) for found in map(SERIES.match, splits) if found)
    for (start, total, _), count in series.items():
        if count < total and len(shards) > 1:
            notes.append(f"Only {count:,} of the {total:,} shards {start}* are here.")
    if len(training := [f"{start}*-of-{total}" for start, total, split in series if split == "train"]) > 1:
        raise UserError(f"There are several sets of training shards: {some(training)}. Give a folder with only one.")
    return splits, notes
