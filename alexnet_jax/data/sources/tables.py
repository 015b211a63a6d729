"""Tables as rows of text, from CSV, lists in text files, JSON and Parquet, and the pictures that their cells name."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from alexnet_jax.data.images import PICTURE_SUFFIXES
from alexnet_jax.data.sources.listing import File, Unclear, composed, without_suffix
from alexnet_jax.data.sources.naming import FILE_WORDS, is_plain_split, names_labels, words
from alexnet_jax.errors import UserError

SPREADSHEET = re.compile(r"\.[ct]sv$", re.IGNORECASE)
TABLE = re.compile(r"\.([ct]sv|jsonl|ndjson|parquet)$", re.IGNORECASE)
TEXT = re.compile(r"\.(txt|lst|json)$", re.IGNORECASE)  # a table only if it lists pictures
_SUFFIX = rf"\.(?i:{'|'.join(sorted(PICTURE_SUFFIXES))})\b"
PICTURE_NAME = re.compile(_SUFFIX + r"(\?.*)?$")
_UPLOAD_HASH = re.compile(r"(?<![^/])[0-9a-f]{6,}(-[0-9a-f]{4,}){0,4}[-_](?=[^/]+$)")  # as Label Studio adds
SAMPLE = 1000  # rows that decide a table's separator, and which of its columns name pictures

type Row = list[str]


@dataclass
class Table:
    name: str
    head: Row  # all "" if it has none
    rows: list[Row]  # none shorter than the head
    lines: list[int]  # of the rows, for messages
    class_columns: dict[str, list[str]] = field(default_factory=dict)  # the classes, where the file states them

    def heading(self, column: int) -> str:
        return self.head[column] or str(column + 1)

    def place(self, row: int) -> str:
        in_lines = re.search(r"\.([ct]sv|txt|lst|jsonl|ndjson)$", self.name.lower())
        return f"{self.name} line {self.lines[row]}" if in_lines else f"record {row + 1} of {self.name}"


class Index:
    """The pictures by every name that a table might use: with or without folders and extension."""

    def __init__(self, pictures: list[File]) -> None:
        self.pictures = pictures
        folders = {file.folder for file in pictures}
        self.parents = {_key(folder).rpartition("/")[2] for folder in folders}
        self.depth = 1 + max((folder.count("/") + bool(folder) for folder in folders), default=0)
        self.by_ending: dict[int, dict[str, list[File]]] = {}  # by how many parts of the path, made when needed

    def find(self, cell: str) -> list[File]:
        """The pictures that a cell could mean. Its leading folders may be those of another computer."""
        key = _key(cell)
        if found := self._find(key):
            return found
        return self._find(_UPLOAD_HASH.sub("", unquote(key))) if PICTURE_NAME.search(key) else []

    def _find(self, key: str) -> list[File]:
        parts = key.split("/")[-self.depth :]
        # `cat/1.jpg` is not `dog/1.jpg`, where there is a `cat/`.
        fewest = 2 if len(parts) > 1 and parts[-2] and parts[-2] in self.parents else 1
        for count in range(len(parts), fewest - 1, -1):
            ending, index = "/".join(parts[-count:]), self._index(count)
            suffix = ending[len(stem := without_suffix(ending)) :]
            exact = [file for file in index.get(stem, ()) if file.name.casefold().endswith(suffix)] if suffix else []
            if found := exact or index.get(ending):
                return found
        return []

    def _index(self, count: int) -> dict[str, list[File]]:
        if count not in self.by_ending:
            index = self.by_ending[count] = {}
            for file in self.pictures:
                index.setdefault("/".join(_key(without_suffix(file.name)).split("/")[-count:]), []).append(file)
        return self.by_ending[count]


def _key(path: str) -> str:
    return composed(path).casefold().replace("\\", "/")


def table_files(files: list[File]) -> list[File]:
    """The files that may be tables. Of text files, these are the ones that begin by listing pictures or splits."""
    others = [file for file in files if not file.picture]
    texts = [file for file in others if TEXT.search(file.name)]
    if len(texts) > 20:  # there may be one for each picture
        stems = {file.stem for file in texts}
        stems -= {file.stem for file in files if file.picture}
        texts = [file for file in texts if file.stem in stems]
    heads = {file: _head(file) for file in texts}
    # A list may leave the extensions out. Small numbers, though, begin the lines of any log.
    starts = {file: re.findall(r'(?m)(?:^|")(?:[^\s,;"]*/)?(?!\d{1,3}\b)([^\s,;/"]+)', h) for file, h in heads.items()}
    wanted = {start for found in starts.values() for start in found}
    known = {stem for file in files if file.picture and (stem := file.stem) in wanted} if wanted else set()

    def lists_pictures(file: File) -> bool:
        named = len(re.findall(_SUFFIX, heads[file])) + len(known.intersection(starts[file]))
        return named > (1 if file.name.lower().endswith(".json") else len(heads[file].strip().splitlines()) / 2)

    listing = [file for file in texts if lists_pictures(file) or names_a_split(file)]
    return [file for file in others if TABLE.search(file.name)] + listing


def _head(file: File) -> str:
    try:
        with file.open() as stream:
            return stream.read(4096).decode("utf-8-sig", errors="replace")
    except UserError as error:
        if isinstance(error.__cause__, FileNotFoundError | PermissionError):  # a broken link, or someone's own notes
            return ""
        raise


def names_a_split(file: File) -> bool:
    """True of `train_test_split.txt`."""
    return not {"split", "splits", "partition"}.isdisjoint(words(file.stem))


def read_table(file: File, index: Index) -> Table:
    """A table in text. Raises Unclear if it is not one."""
    text = file.read().decode("utf-8-sig", errors="replace")  # other encodings matter only in cells we use
    if re.search(r"\.(nd)?jsonl?$", file.name.lower()):
        return from_records(file.name, _json_records(file.name, text))
    lines = text.splitlines()
    sample = "\n".join(spread(lines))
    separators = ",;\t|" if SPREADSHEET.search(file.name) else ",;\t| "
    separator = max(separators, key=lambda separator: _file_column(_split(sample, separator), index)[0])
    numbered = _split(text, separator)
    score, column = _file_column(numbered, index)
    if not score[0]:
        raise names_no_picture(file.name)
    return _under_heading(file.name, numbered, column, index)


class Unrelated(Unclear):
    """The table seems to be about something else."""


def names_no_picture(name: str) -> Unrelated:
    return Unrelated(
        f"{name} names none of the pictures beside it. "
        "It needs a column of file names and one of labels, saved as CSV UTF-8."
    )


def spread[T](items: list[T]) -> list[T]:
    return items[:: 1 + len(items) // SAMPLE]


def _split(text: str, separator: str) -> list[tuple[int, Row]]:
    """The rows that are not empty, each with its line number."""
    if separator == " ":  # where a name may have spaces in it, up to its extension
        text = re.sub(rf"(?m)^(?!\d+ )([^\"\n]*?{_SUFFIX})(?= |\r?$)", r'"\1"', text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [composed(cell.strip()) for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [(line, row) for line, row in rows if any(row)]


def _file_column(numbered: list[tuple[int, Row]], index: Index) -> tuple[tuple[int, int], int]:
    """A score for this way of splitting the text, and the column that names most pictures."""
    for rows in (spread(numbered), numbered):  # there may be only a few of its pictures
        cells = {(column, cell) for _, row in rows for column, cell in enumerate(row)}
        hits: Counter[int] = Counter()
        for column, cell in cells:
            hits[column] += bool(index.find(cell)) * (1 + bool(PICTURE_NAME.search(cell)))
        if hits.total():
            column = max(sorted(hits), key=hits.__getitem__)
            return (hits[column], sum(len(row) > 1 for _, row in rows)), column
    return (0, 0), 0


def _under_heading(name: str, numbered: list[tuple[int, Row]], column: int, index: Index) -> Table:
    """Titles may come before the heading, and units or rows whose pictures are missing after it."""
    rows = [row for _, row in numbered]
    start = next(i for i, row in enumerate(rows) if len(row) > column and index.find(row[column]))
    values = {cell for row in spread(rows[start:]) if row not in rows[:start] for cell in enumerate(row) if cell[1]}

    def may_be_heading(row: Row) -> bool:
        if sum(map(bool, row)) < min(2, len(rows[start])) or any(map(PICTURE_NAME.search, row)):
            return False
        return sum(cell in values for cell in enumerate(row)) < max(1, len(row) // 2)

    above = [i for i in range(start) if may_be_heading(rows[i])]
    top = max(above, key=lambda i: (_heading_likeness(rows[i]), i), default=-1)
    head = rows[top] if above else [""] * len(rows[start])
    body = [(line, row) for line, row in numbered[top + 1 :] if row != head]
    for _, row in body:
        row += [""] * (max(len(head), column + 1) - len(row))
    return Table(name, head, [row for _, row in body], [line for line, _ in body])


def _heading_likeness(row: Row) -> tuple[int, bool]:
    familiar = any(names_labels(cell) or "id" in words(cell) or FILE_WORDS.intersection(words(cell)) for cell in row)
    return len({cell for cell in row if words(cell)}), familiar


def _json_records(name: str, text: str) -> Iterator[tuple[int, Any]]:
    if name.lower().endswith(".json"):
        whole = parse_json(text, name)
        yield from ((1, record) for record in _records_in(whole))
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield number, _fields(parse_json(line, f"{name} line {number}"))


def _records_in(whole: Any) -> Iterator[dict[str, Any]]:
    """Those of a list, or of a mapping from pictures to labels, or from classes or splits to lists."""
    if isinstance(whole, list):
        yield from map(_fields, whole)
    if not isinstance(whole, dict):
        return
    for mapping in (whole, *(value for value in whole.values() if isinstance(value, dict))):
        splits = {key: value for key, value in mapping.items() if isinstance(value, list) and is_plain_split(key)}
        if len(splits) > 1:
            whole = splits  # and not the version or the notes beside them
    for key, value in whole.items():
        yield from ({"key": key} | _fields(item) for item in (value if isinstance(value, list) else [value]))


def _fields(item: Any) -> dict[str, Any]:
    if isinstance(item, list):
        return {str(i): value for i, value in enumerate(item, 1)}
    return item if isinstance(item, dict) else {"value": item}


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unclear(f"{place} is not JSON ({error}). Mend it, and save it as UTF-8.") from error


def from_records(name: str, records: Iterable[tuple[int, dict[str, Any]]]) -> Table:
    """A table with a column for each field. Fields inside fields have dotted names."""
    columns: dict[str, int] = defaultdict(lambda: len(columns))
    texts: dict[str, str] = {}  # so that a million rows share their labels
    rows, lines = [], []
    for line, record in records:
        cells = {columns[key]: texts.setdefault(text, text) for key, text in _flattened(record, "")}
        rows.append([cells.get(column, "") for column in range(len(columns))])
        lines.append(line)
        if len(columns) > 2000:
            raise Unclear(f"{name} has over 2,000 different fields. Give each picture a row, with the same fields.")
    for row in rows:
        row += [""] * (len(columns) - len(row))
    return Table(name, list(columns), rows, lines)


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    while isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, str):
        yield key, composed(value.strip())
    else:
        empty = value is None or value == [] or value != value  # the last is NaN
        yield key, "" if empty else str(value)[:200]
