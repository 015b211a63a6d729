"""The names of a model's outputs: those that a checkpoint carries, and those that the user gives."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alexnet_jax.errors import UserError

type Classes = str | Path | Sequence[str]  # a text file with a name a line, or the names

MAX_LISTS = 100  # that are looked at, since a small pickle can name one long list many times
_NAME, _INDEX, _TO = "(class|label)(es|s|_?names?)?", "(idx|index|id)", "_?(to|2)_?"
# A map states each output's index, so it counts for more than a list, which may be in an order for display.
TO_INDEX, FROM_INDEX = rf"{_NAME}{_TO}{_INDEX}", rf"{_INDEX}{_TO}{_NAME}"
MAPS = rf"{TO_INDEX}|{FROM_INDEX}|{_NAME}_(indices|map|mapping)"
LISTS = rf"{_NAME}_?|{_NAME}_list|names|categories|vocab"


def carried_names(entries: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The class lists among a checkpoint's entries, such as `class_to_idx` or `meta.classes`, by entry."""
    titles = {key: key.rpartition(".")[2].lower() for key in entries}
    for pattern in (MAPS, LISTS):
        keys = [key for key, title in titles.items() if re.fullmatch(pattern, title)][:MAX_LISTS]
        if lists := {key: names for key in keys if (names := _in_order(entries[key], titles[key]))}:
            return lists
    return {}


def _in_order(value: Any, title: str) -> tuple[str, ...]:
    """The names in a list, or in a map from or to the indices 0, 1, …. None at all if `value` is anything else."""
    if isinstance(value, str):  # safetensors' metadata
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return ()
    if isinstance(value, dict):
        pairs = [pair for pair in value.items() if {type(part) for part in pair} <= {str, int}]
        readings = [] if re.fullmatch(TO_INDEX, title) else [pairs]
        readings += [] if re.fullmatch(FROM_INDEX, title) else [[pair[::-1] for pair in pairs]]
        # Names can be numbers too. Where the title does not say which way the map goes, its types or values must.
        if len(readings) == 2 and (typed := [r for r in readings if all(type(index) is int for index, _ in r)]):
            readings = typed
        tables = [{str(index): name for index, name in reading} for reading in readings]
        orders = {tuple(table.get(str(index)) for index in range(len(value))) for table in tables}
        complete = [order for order in orders if None not in order]
        value = complete[0] if len(complete) == 1 else None
    if not (isinstance(value, list | tuple) and all(type(name) in (str, int) for name in value)):
        return ()
    return tuple(map(str, value)) if len(set(map(str, value))) == len(value) else ()


def given_names(classes: Classes, count: int) -> tuple[str, ...]:
    """`count` different names. A file's blank lines, and the spaces around its names, are dropped."""
    if isinstance(classes, str | Path):
        try:
            text = Path(classes).expanduser().read_text(encoding="utf-8-sig")
        except OSError as error:
            raise UserError(f"Cannot read {classes}: {error.strerror}. Give a text file of class names.") from error
        except UnicodeDecodeError as error:
            raise UserError(f"{classes} is not UTF-8 text. Save it as UTF-8, with a class name a line.") from error
        source, names = classes, tuple(filter(None, map(str.strip, text.split("\n"))))
    else:
        source, names = "classes", tuple(map(str, classes))
    if len(names) != count:
        raise UserError(
            f"{source} has {len(names):,} names, and the model has {count:,} classes. "
            "Give one name for each, a line apiece, in the order of the outputs and with no heading."
        )
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise UserError(f"{source} has {name[:100]!r} {times} times. Give each class a name of its own.")
    return names
