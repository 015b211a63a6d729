"""The fields of nested dataclasses: their dotted names, their types and the rules written beside them."""

import dataclasses
import os
import textwrap
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

from alexnet_jax.errors import UserError


@dataclass(frozen=True)
class Range:
    """In a field's annotation: the numbers that it admits."""

    words: str
    admits: Callable[[float], bool]


@dataclass(frozen=True)
class Own:
    """In a field's annotation: the user's own objects that may stand in it."""

    words: str
    admits: Callable[[Any], bool]


@dataclass(frozen=True)
class Described:
    """Stands for a user's object in a config that was read back from a run folder."""

    python: str

    def __repr__(self) -> str:
        return self.python


def _parts(value: Any) -> dict[str, Any] | None:
    """The fields of one of the config's dataclasses, or the items of a tuple of them."""
    if type(value).__module__ == f"{__package__}.schema":
        return vars(value)
    if type(value) is tuple and value and all(map(_parts, value)):
        return {str(i): part for i, part in enumerate(value)}
    return None


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Every field by its dotted name, such as `mesh.layout` or `stages.0.rate`."""
    if (parts := _parts(value)) is None:
        return {prefix[:-1]: value}
    return {k: v for name, part in parts.items() for k, v in flatten(part, f"{prefix}{name}.").items()}


def own_objects(config: Any) -> dict[str, Any]:
    """The fields that hold objects of the user's, by dotted name."""

    def plain(value: Any) -> bool:
        return all(map(plain, value)) if type(value) is tuple else isinstance(value, str | int | float | None)

    return {name: value for name, value in flatten(config).items() if not plain(value)}


def to_json(config: Any, describe: Callable[[Any], str]) -> Any:
    """What `parse` reads back. Each of the user's objects becomes its description."""
    if isinstance(config, str | int | float | None):
        return config
    if type(config) is tuple and all(isinstance(x, int | float) or _parts(x) or callable(x) for x in config):
        return [to_json(part, describe) for part in config]
    if parts := _parts(config):
        return {name: to_json(part, describe) for name, part in parts.items()}
    return {"python": config.python if isinstance(config, Described) else describe(config)}


def flag(name: str) -> str:
    """A field as the user types it. A layer's, such as Conv.size, is no flag."""
    return name if name[:1].isupper() else "--" + name.replace("_", "-")


def override[T](config: T, changes: dict[str, Any]) -> T:
    """A copy with fields changed, by dotted name. A dict changes only the fields that it names."""
    for name, value in changes.items():
        field, _, rest = name.partition(".")
        if field not in (parts := _parts(config) or {}):
            raise UserError(f"There is no field {field} among {', '.join(parts) or 'those of your own object'}.")
        if rest or (isinstance(value, dict) and _parts(parts[field])):
            value = override(parts[field], {rest: value} if rest else value)
        parts = parts | {field: value}
        config = tuple(parts.values()) if isinstance(config, tuple) else type(config)(**parts)  # type: ignore[assignment]
    return config


@cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def parse(kind: Any, value: Any, name: str = "") -> Any:
    """`value`, which may come from JSON or from a hand-written config, checked and made into a `kind`."""
    kind = getattr(kind, "__value__", kind)
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and JAX's numbers
    if origin is Annotated:
        return _parse_by_rule(options[0], options[1], value, name)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else parse(options[0], value, name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, kind | dict):
        fields, hints = value if isinstance(value, dict) else vars(value), _hints(kind)
        if unknown := fields.keys() - hints.keys():
            raise UserError(f"There is no field {min(unknown)} among {', '.join(hints)}.")
        return kind(**{k: parse(hints[k], v, f"{name}.{k}".lstrip(".")) for k, v in fields.items()})
    if origin is tuple and isinstance(value, tuple | list) and (... in options or len(options) == len(value)):
        numbered = dataclasses.is_dataclass(options[0])
        return tuple(parse(options[0], part, f"{name}.{i}" if numbered else name) for i, part in enumerate(value))
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if (origin is Literal and value in options) or type(value) is kind or (kind, type(value)) == (float, int):
        return value
    expected = " or ".join(map(str, options)) if origin is Literal else getattr(kind, "__name__", kind)
    expected = "a list" if origin is tuple else f"a config.{expected}" if dataclasses.is_dataclass(kind) else expected
    raise UserError(f"{flag(name)} is {textwrap.shorten(repr(value), 80)}, but must be {expected}.")


def _parse_by_rule(kind: Any, rule: Range | Own, value: Any, name: str) -> Any:
    if isinstance(rule, Range):
        if not rule.admits(value := parse(kind, value, name)):
            raise UserError(f"{flag(name)} is {value}, but must be {rule.words}.")
        return value
    if isinstance(value, dict) and value.keys() == {"python"}:
        return Described(value["python"])
    if isinstance(value, Described) or rule.admits(value):
        return value
    try:
        return parse(kind, value, name)
    except UserError as error:
        if isinstance(value, dict) or _parts(value):  # the fault is in one of its fields
            raise
        raise UserError(f"{str(error).removesuffix('.')}, or {rule.words}.") from None
