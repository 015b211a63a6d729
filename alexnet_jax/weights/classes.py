"""The names of a model's outputs: those that a checkpoint carries, and those that the user gives."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alexnet_jax.errors import UserError

type Classes = str | Path | Sequence[str]  # a text file with a name a line, or the names

_NAME, _INDEX, _TO = "(class|label)(es|s|_?names?)?", "(idx|index|id)", "_?(to|2)_?"
# A map states each output's index, so it counts for more than a list, which may be in an order for display.
MAPS = re.compile(rf"{_NAME}{_TO}{_INDEX}|(?P<by_index>{_INDEX}{_TO}{_NAME})|{_NAME}_(indices|map|mapping)", re.I)
LISTS = re.compile(rf"{_NAME}_?|{_NAME}_list|names|categories|vocab", re.I)


def carried_names(entries: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The class lists among a checkpoint's entries, such as `class_to_idx` or `meta.classes`, by entry."""
    for pattern in (MAPS, LISTS):
        lists = {
            key: names
            for key, value in entries.items()
            if (match := pattern.fullmatch(key.rpartition(".")[2]))
            and (names := _in_order(value, bool(match.groupdict().get("by_index"))))
        }
        if lists:
            return lists
    return {}


def _in_order(value: Any, by_index: bool) -> tuple[str, ...]:
    """The names in a list, or in a map from or to the indices 0, 1, …. None at all if `value` is anything else."""
    if isinstance(value, str):  # safetensors' metadata
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return ()
    if isinstance(value, dict):
        if not all(type(part) in (str, int) for pair in value.items() for part in pair):
            return ()
        by_index = by_index or all(isinstance(name, str) for name in value.values())
        names = {str(k if by_index else v): v if by_index else k for k, v in value.items()}
        value = [names.get(str(index)) for index in range(len(value))]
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
