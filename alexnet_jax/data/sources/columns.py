"""Which columns of a table hold the files, the labels and the splits."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

from alexnet_jax.config import Input, flag
from alexnet_jax.data.sources import naming
from alexnet_jax.data.sources.listing import COLUMN_FIELDS, Unclear, some
from alexnet_jax.data.sources.naming import (
    FILE_WORDS,
    LABEL_HEADS,
    SPLIT_HEADS,
    is_remark,
    names_labels,
    split_of,
    subject,
    words,
)
from alexnet_jax.data.sources.tables import PICTURE_NAME, Index, Table, names_no_picture, spread
from alexnet_jax.errors import UserError

TRUTHS = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "t"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "f", ""], False),
}


class Labels(NamedTuple):
    heading: str  # "" where there is a column for each class
    cells: list[str]  # for each row of the table; "" where it has no label
    stated: bool  # by a flag or a heading, and not only by the lack of another column

    def __str__(self) -> str:
        return f"the column {self.heading}" if self.heading else "the column for each class"


def named_column(table: Table, name: str | None) -> int | None:
    """The column that a flag means: by its heading, or else by its number from 1."""
    heads = [head.casefold() for head in table.head]
    if name and name.casefold() in heads:
        return table.head.index(name) if name in table.head else heads.index(name.casefold())
    return int(name) - 1 if name and name.isdecimal() and 0 < int(name) <= len(heads) else None


def check_column_flags(tables: list[Table], input: Input, fields: Iterable[str] = COLUMN_FIELDS) -> None:
    """Refuse a flag that names a column which no table has."""
    for field in fields:
        if (name := getattr(input, field)) and all(named_column(table, name) is None for table in tables):
            headings = dict.fromkeys(table.heading(i) for table in tables for i in range(len(table.head)))
            raise UserError(
                f"{flag('input.' + field)} {name} is no column of {some((table.name for table in tables), 3)}. "
                f"Choose from {some(headings, 20)}."
            )


def file_column(table: Table, index: Index) -> int:
    """The column that names the pictures. Row numbers and ids fit pictures called 1.jpg, 2.jpg... only by chance."""
    rows, columns = spread(table.rows), range(len(table.head))
    if not any(index.find(cell) for row in rows for cell in row):
        rows = table.rows
    hits = [{row[i] for row in rows if index.find(row[i])} for i in columns]
    most = max(map(len, hits), default=0)
    if not most:
        raise names_no_picture(table.name)

    def has_suffixes(i: int) -> bool:
        return sum(bool(PICTURE_NAME.search(row[i])) for row in rows) > len(rows) / 2

    def is_headed(i: int) -> bool:
        return not FILE_WORDS.isdisjoint(words(table.head[i])) and not is_remark(table.head[i])

    fitting = [i for i in columns if 2 * len(hits[i]) >= most or (hits[i] and has_suffixes(i))]
    for preferred in (
        has_suffixes,
        lambda i: not names_labels(table.head[i]) and naming.MASK_WORDS.isdisjoint(words(table.head[i])),
        lambda i: len({row[i] for row in rows}) > 0.9 * len(rows),
        lambda i: table.head[i] == "file_name",  # Hugging Face's
        is_headed,
        lambda i: bool(table.head[i]) and not is_remark(table.head[i]),
    ):
        fitting = list(filter(preferred, fitting)) or fitting
    best = max(fitting, key=lambda i: (len(hits[i]), sum(map(len, hits[i]))))

    def disagrees(i: int) -> bool:
        pairs = ((index.find(row[i]), index.find(row[best])) for row in rows)
        return any(one and other and set(one).isdisjoint(other) for one, other in pairs)

    rivals = list(filter(disagrees, fitting))
    numbers = [int(cell) for cell in hits[best] if cell.isdecimal() and len(cell) < 10]
    if len(numbers) == len(hits[best]) and max(numbers) - min(numbers) < 2 * len(table.rows):
        named = (i for i in columns if has_suffixes(i) or (is_headed(i) and len({row[i] for row in rows}) >= most))
        named = (i for i in named if is_headed(i) or not is_headed(best))
        rivals += [i for i in named if not hits[i] and not _repeats_cell(rows, i, best)]
    if rivals:
        raise (UserError if any(map(names_labels, table.head)) else Unclear)(  # or it may be about something else
            f"The pictures of {table.name} could be named by its column {table.heading(best)} ({rows[0][best]}) or "
            f"{table.heading(rivals[0])} ({rows[0][rivals[0]]}). Choose with --input.file-column."
        )
    return best


def _repeats_cell(rows: list[list[str]], column: int, number: int) -> bool:
    """Whether each row's number comes again in this column, as 7 does in `https://host/full_7.jpg`."""
    return all(row[number] in re.findall(r"\d+", row[column].rpartition("/")[2])[-1:] for row in rows)


class Columns:
    """A table's columns but that of the files, judged by the rows whose pictures were found."""

    def __init__(self, table: Table, found: Sequence[int], files: int | None, input: Input) -> None:
        self.table, self.found, self.split_column = table, found, input.split_column
        self.label_column = named_column(table, input.label_column)
        counts = {i: Counter(table.rows[row][i] for row in found) for i in range(len(table.head)) if i != files}
        headless = not any(table.head)
        self.values = {i: c for i, c in counts.items() if any(c) and (table.head[i] or headless)}

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.table.rows]

    def column(self, i: int, stated: bool) -> Labels:
        return Labels(self.table.heading(i), self.cells(i), stated)

    @cached_property
    def others(self) -> list[int]:
        """The columns that may hold labels."""
        return [i for i in self.values if i not in self.split_columns]

    def classlike(self) -> list[int]:
        """Those of them whose few values recur, and whose heading does not say that they are something else."""
        others = [i for i in self.others if not is_remark(self.table.head[i])]
        if len(others) > 3 and all(self._is_numeric(i) and not self._is_yes_no(i) for i in others[-2:]):
            others = [
                i for i in others if names_labels(self.table.head[i]) or not self._is_numeric(i)
            ]  # not a bounding box's
        others = [i for i in others if not self._is_free_form(i)]
        return [i for i in others if 1 < len(self.values[i]) <= max(2, len(self.found) / 2)]

    def labels(self) -> Labels | None:
        """The labels, or None if the table has nothing like them. Raises Unclear if it has several readings."""
        if self.label_column is not None:
            return self.column(self.label_column, stated=True)
        head, others = self.table.head, self.others
        if headed := self._headed:
            rivals = [i for i in headed if not self._alike(i, headed[0])]
            if rivals and not head[headed[0]].lower().startswith(("label", "cls")):
                raise self._unclear(headed)
            return self.column(headed[0], stated=True)
        if self._one_hot:
            return self._one_hot_labels()
        hinted = [i for i in others if names_labels(head[i]) and not self._is_free_form(i)]
        if not hinted and all(is_remark(head[i]) for i in others) and len(others) != 1:
            return None
        # A column of places or authors may be the labels after all. One of sizes or of notes is not.
        idle = [i for i in others if self._is_numeric(i) or self._is_free_form(i) or len(self.values[i]) == 1]
        candidates = hinted or [i for i in others if not (i in idle and is_remark(head[i]))] or others
        if self._is_free_form(candidates[0]) or not all(self._alike(i, candidates[0]) for i in candidates):
            raise self._unclear(candidates)
        named = max(candidates, key=lambda i: not self._is_numeric(i))  # names rather than their ids
        return self.column(named, stated=False)

    @cached_property
    def _headed(self) -> list[int]:
        heads = {i: "".join(re.findall(r"[^\W_]+", self.table.head[i])).lower() for i in self.values}
        headed = [i for name in (*LABEL_HEADS, "cls") for i, head in heads.items() if head == name]
        return headed or [i for i in heads if self.table.head[i] in self.table.class_columns]

    def _alike(self, one: int, other: int) -> bool:
        """Whether two columns sort the pictures into the same classes."""
        pairs = {(self.table.rows[row][one], self.table.rows[row][other]) for row in self.found}
        return len(pairs) == len(self.values[one]) == len(self.values[other])

    def _is_free_form(self, i: int) -> bool:
        """True of captions, ids and measurements."""
        values = self.values[i]
        unique = len(self.found) >= 10 and len(values) > 0.9 * len(self.found)
        return unique or (len(values) > 10 and any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", value) for value in values))

    def _unclear(self, candidates: list[int]) -> Unclear:
        shown = (f"{self.table.heading(i)} ({some(list(self.values[i])[:2])[:40]}...)" for i in candidates)
        return Unclear(
            f"It is unclear which column of {self.table.name} holds the labels, if any: {some(shown)}. "
            "Head it 'label', or give --input.label-column."
        )

    def _is_numeric(self, i: int) -> bool:
        return all(re.fullmatch(r"[-\d.]*", value) for value in self.values[i])

    def _is_yes_no(self, i: int) -> bool:
        """Whether nine in ten of its cells are 0 or 1, yes or no, and the like."""
        return sum(count for value, count in self.values[i].items() if value.lower() in TRUTHS) > 0.9 * len(self.found)

    def _check_yes_no(self, columns: list[int], error: type[UserError]) -> None:
        for row, i in product(self.found, columns):
            if (cell := self.table.rows[row][i]).lower() not in TRUTHS:
                raise error(f"{self.table.place(row)} has {cell!r} under {self.table.head[i]}. Make it 0 or 1.")

    @cached_property
    def _one_hot(self) -> list[int]:
        """The columns that are a class each. One of them may be called train."""
        if self._headed or self.label_column is not None or not any(self.table.head):
            return []
        columns = [i for i in self.values if self._is_yes_no(i) and i != named_column(self.table, self.split_column)]
        switches = [i for i in columns if self._is_split_switch(i)]
        for dropped in ([], [i for i in switches if "is" in words(self.table.head[i])], switches):
            columns = [i for i in columns if i not in dropped]
            if all(len(self._ticked(row, columns)) == 1 for row in self.found):
                break
        else:
            if any(names_labels(self.table.head[i]) for i in self.values if i not in columns):
                return []
        return columns if len(columns) > 1 and not all(map(self._is_split_switch, columns)) else []

    def _ticked(self, row: int, columns: list[int]) -> list[str]:
        return [self.table.head[i] for i in columns if TRUTHS.get(self.table.rows[row][i].lower())]

    def _one_hot_labels(self) -> Labels:
        self._check_yes_no(self._one_hot, Unclear)
        ticks = [self._ticked(row, self._one_hot) for row in range(len(self.table.rows))]
        several, none = [row for row in self.found if ticks[row][1:]], [row for row in self.found if not ticks[row]]
        if several or len(none) > len(self.found) / 10:
            row = (several or none)[0]
            what = f"several labels ({some(ticks[row])})" if several else "none of the columns' labels"
            raise Unclear(
                f"{self.table.place(row)} has {what}, and a picture needs exactly one. "
                "Add a column 'label', or give one of the columns as --input.label-column."
            )
        return Labels("", ["".join(ticked[:1]) for ticked in ticks], stated=True)

    def _is_split_switch(self, i: int) -> bool:
        head = self.table.head[i]
        return bool(split_of(head)) and set(subject(head)) <= {"is", "in", "for", "use", "flag"} and self._is_yes_no(i)

    @cached_property
    def split_columns(self) -> list[int]:
        """By flag, by heading, or by values such as train and test. Or switches, such as is_valid."""
        if (named := named_column(self.table, self.split_column)) is not None:
            return [named]
        labels = self._headed[:1] if self.label_column is None else [self.label_column]
        columns = [i for i in self.values if i not in labels and i not in self._one_hot]

        def names_splits(i: int) -> bool:
            splits = naming.splits_of(self.values[i]) if len(self.values[i]) < 7 else {}
            mostly = len(splits) > len(self.values[i]) / 2
            return mostly and (len(set(splits.values())) > 1 or all(map(naming.is_plain_split, splits)))

        headed = [i for name in SPLIT_HEADS for i in columns if words(self.table.head[i]) == (name,)]
        by_values = [i for i in columns if names_splits(i) and (i in headed or len(self.values[i]) > 1)]
        if (
            len(by_values) > 1
            and self.split_column is None
            and not all(self._alike(i, by_values[0]) for i in by_values)
        ):
            raise UserError(
                f"The splits of {self.table.name} could be in its column "
                f"{' or '.join(map(self.table.heading, by_values))}. Choose with --input.split-column."
            )
        switches = [
            i
            for i in columns
            if self._is_split_switch(i) and (len(self.values) > 1 or "is" in words(self.table.head[i]))
        ]
        headed = [i for i in headed if words(self.table.head[i]) != ("dataset",)]
        hinted = [i for i in columns if self._hints_at_splits(i)] if len(self.values) > 1 else []
        return by_values[:1] or switches or (headed + hinted)[:1]  # the last are refused, unless they can be read

    def _hints_at_splits(self, i: int) -> bool:
        """Whether it has a few values, and they or its heading speak of splits, as `mode` with tr and te does."""
        head, values = self.table.head[i], self.values[i]
        if not 1 < len(values) < 6 or names_labels(head):
            return False
        by_heading = split_of(head) or not naming.SPLIT_HINTS.isdisjoint(words(head))
        by_value = any(naming.is_held_out(value) or value.lower() in naming.SPLIT_ABBREVIATIONS for value in values)
        return bool(by_heading) or by_value or ("" in values and any(map(naming.is_plain_split, values)))

    def splits(self, rows: Collection[int]) -> dict[int, str]:
        """The split of each of these rows, if the table has columns for that."""
        columns, table = self.split_columns, self.table
        if not columns or self.split_column == "":
            return {}
        chosen = self.split_column and split_of(table.head[columns[0]]) and self._is_yes_no(columns[0])
        if chosen or all(map(self._is_split_switch, columns)):
            self._check_yes_no(columns, UserError)
            by_head = naming.splits_of(table.head[i] for i in columns)
            rest = "test" if "train" in by_head.values() else "train"
            ticks = {row: [by_head[head] for head in self._ticked(row, columns)] for row in rows}
            return {row: max(ticked, key=lambda split: split != "train", default=rest) for row, ticked in ticks.items()}
        (column,) = columns
        by_value = naming.splits_of({table.rows[row][column] for row in rows})
        for row in rows:
            if (cell := table.rows[row][column]) not in by_value:
                raise UserError(
                    f"{table.place(row)} has the split {cell!r}. Make it train, val or test. "
                    f"If the column {table.heading(column)} is no split, give --input.split-column ''."
                )
        return {row: by_value[table.rows[row][column]] for row in rows}
