"""Pictures labelled by CSV files, as spreadsheets and scripts save them."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from alexnet_jax.console import note
from alexnet_jax.data.sources.listing import SPLIT_NAMES, Example, File, Reading, composed, some, split_among, words
from alexnet_jax.errors import UserError

TABLE = re.compile(r"(?<!submission)\.[ct]sv$", re.IGNORECASE)  # Kaggle's sample answers are made up
LABEL_HEADS = ("label", "labels", "labelname", "classname", "class", "classes", "category", "target")
SPLIT_HEADS = ("split", "set", "subset", "dataset", "partition")

type Index = dict[str, list[File]]
type Rows = list[tuple[int, list[str]]]  # each with its line number


class NoLabels(UserError):
    """The table is about something else."""


class Entry(NamedTuple):
    place: str  # for messages
    file: File
    label: str
    split: str


def from_tables(files: list[File], *, headed: bool) -> Reading:
    """With `headed`, a table counts only if a column is headed as labels, and most pictures are listed."""
    pictures = [file for file in files if file.picture]
    index = _index(pictures)
    entries: dict[str, Entry] = {}
    used, refusals = [], []
    for table in (file for file in files if TABLE.search(file.name)):
        try:
            for entry in _entries(table, index, headed):
                first = entries.setdefault(entry.file.name, entry)
                if (first.label, first.split) != (entry.label, entry.split):
                    raise UserError(
                        f"{entry.file.name} is {first.label} ({first.split}) in {first.place}, but "
                        f"{entry.label} ({entry.split}) in {entry.place}. Keep one of them."
                    )
            used.append(table.name)
        except NoLabels as refusal:
            refusals.append(refusal)
    if not entries or (headed and len(entries) < len(pictures) / 2):
        raise (refusals[0] if refusals else NoLabels(f"{some(used)} leaves most pictures without a label."))
    _check_spelling(list(entries.values()))

    left_out = []
    if unlabelled := [file.name for file in pictures if file.name not in entries]:
        left_out.append(f"Left out, as they have no label: {some(unlabelled)}.")
    places = {file.name: place for place, file in enumerate(pictures)}
    listing = defaultdict(list)
    for entry in sorted(entries.values(), key=lambda entry: places.get(entry.file.name, -1)):
        listing[entry.split].append(Example(entry.file, entry.label))
    return Reading(dict(listing), some(used), left_out)


def _check_spelling(entries: list[Entry]) -> None:
    """Refuse labels such as cat and Cat, or 1 and 1.0, which would silently be classes of their own."""
    spellings: dict[str, Entry] = {}
    for label, entry in {entry.label: entry for entry in reversed(entries)}.items():
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise UserError(f"{entry.place} has a control character in the label {label!r}. Remove it.")
        plain = " ".join(re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label)).split())
        key = plain.casefold() if len(plain) > 1 else plain  # a and A may well be two classes
        if (other := spellings.setdefault(key, entry)) is not entry:
            raise UserError(
                f"{other.place} has the label {other.label!r}, and {entry.place} has {label!r}. "
                "Spell them alike, or make them differ more."
            )


def _entries(table: File, index: Index, headed: bool) -> Iterator[Entry]:
    rows, names = _parse(table, index)
    start = next(i for i, (_, row) in enumerate(rows) if _candidates(_cell(row, names), index))
    # Titles may come before the header, and rows whose files are missing after it.
    above = [i for i in range(start) if _cell(rows[i][1], names) and sum(map(bool, rows[i][1])) > 1]
    top = next((i for i in above if _column(rows[i][1], LABEL_HEADS) is not None), max(above, default=-1))
    head, body = rows[top][1] if top >= 0 else [], rows[top + 1 :]
    labels, splits = _column(head, LABEL_HEADS), _column(head, SPLIT_HEADS)
    if labels is None:
        others = {i for _, row in rows[start:] for i, cell in enumerate(row) if cell} - {names, splits}
        others = {i for i in others if not head or _cell(head, i)}
        if headed or len(others) != 1:
            raise NoLabels(f"It is unclear which column of {table.name} holds the labels. Head it 'label'.")
        (labels,) = others

    table_split = split_among(words(table.name))
    width = len(head) or len(rows[start][1])
    classes = {_cell(row, labels) for _, row in body if _candidates(_cell(row, names), index)}
    for line, row in body:
        place, name, label = f"{table.name} line {line}", _cell(row, names), _cell(row, labels)
        if not (name and label) or row == head:
            continue
        if "\N{REPLACEMENT CHARACTER}" in name + label and label in classes:
            raise UserError(f"{place} has accents in an unknown encoding. Save the file as CSV UTF-8.")
        if splits is not None and _cell(row, splits).lower() not in SPLIT_NAMES and label in classes:
            raise UserError(f"{place} has the split {_cell(row, splits)!r}. Make it train, val or test.")
        split = table_split if splits is None else SPLIT_NAMES.get(_cell(row, splits).lower())
        found = _nearest(_candidates(name, index), table, split)
        if len(found) > 1:
            raise UserError(f"{place}: {name} could be any of {some(f.name for f in found)}. Give its folder too.")
        if found and any(row[width:]):
            raise UserError(f"{place} has more cells than the first row. Quote labels with commas.")
        if found or label in classes:
            file = found[0] if found else File(name, bytes)  # a missing picture counts as an unreadable one
            yield Entry(place, file, label, split or split_among(file.name.split("/")[:-1]) or "train")
        else:
            note(f"Left out {place}: there is no picture {name}.")


def _parse(table: File, index: Index) -> tuple[Rows, int]:
    """The rows, and the column of file names. The right separator is the one that brings out most pictures."""
    text = table.read().decode("utf-8-sig", errors="replace")  # other encodings matter only in cells we use
    readings = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [composed(cell.strip()) for cell in row]) for row in reader]
        except csv.Error:
            continue
        columns = defaultdict(set)
        for _, row in rows:
            for i, cell in enumerate(row):
                if len(row) > 1 and _candidates(cell, index):
                    columns[i].add(cell)
        # Row numbers match pictures named 1.jpg, 2.jpg... too, so extensions count, then a heading.
        for i, cells in columns.items():
            score = len(cells) + sum("." in cell for cell in cells), bool(_cell(rows[0][1], i))
            readings.append((score, rows, i))
    if not readings:
        raise NoLabels(
            f"{table.name} names none of the pictures beside it. "
            "It needs a column of file names and one of labels, saved as CSV UTF-8."
        )
    _, rows, names = max(readings, key=lambda reading: reading[0])
    return rows, names


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _column(head: list[str], wanted: tuple[str, ...]) -> int | None:
    heads = ["".join(words(cell)).lower() for cell in head]
    return next((heads.index(name) for name in wanted if name in heads), None)


def _endings(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = composed(path).casefold().replace("\\", "/").split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def _index(pictures: list[File]) -> Index:
    """The pictures by every name that a table might use: with or without folders and extension."""
    index = defaultdict(list)
    for file in pictures:
        for key in {*_endings(file.name), *_endings(posixpath.splitext(file.name)[0])}:
            index[key].append(file)
    return index


def _candidates(name: str, index: Index) -> list[File]:
    """The pictures that a cell could mean. Its leading folders may be those of another computer."""
    return next((index[ending] for ending in _endings(name) if ending in index), [])


def _nearest(files: list[File], table: File, split: str | None) -> list[File]:
    """Of pictures that share a name, those under the table's own folder, and then those under its split's."""
    files = [f for f in files if f.name.startswith(table.name.removesuffix(table.base))] or files
    return [f for f in files if split and split_among(f.name.split("/")[:-1]) == split] or files
