"""A user's object in words, which a run records so that it notices when another takes its place."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def describe(value: Any) -> str:
    """The names of its functions and classes, and the numbers and switches that they were made with.

    optax.sgd(0.1) is `chain(identity, scale(-0.1))`. Arrays, a user's lists, globals and code are not looked at.
    """
    table = hasattr(value, "head")  # whose layers spell themselves out
    return repr(value) if table else ", ".join(_words(value, ()))


def without_schedules(description: str) -> str:
    """A description without what its schedules were made with. Two optimizers that then agree have the same state."""
    kept, depth = [], 0
    for word in re.split(r"(\w*schedules?\(|[()])", description):
        if not depth:
            kept.append(word)
        if depth or (word.endswith("(") and "schedule" in word):
            depth += word.endswith("(") - (word == ")")
    return "".join(kept)


def _words(value: Any, above: tuple[int, ...]) -> Iterator[str]:
    if id(value) in above:
        return
    if isinstance(value, type):
        yield value.__name__
    elif isinstance(number := _unboxed(value), int | float):
        yield str(number) if isinstance(number, int) else f"{number:.7g}"
    else:
        name, parts = _name_and_parts(value)
        words = [word for part in parts for word in _words(part, (*above, id(value)))]
        yield from [f"{name}({', '.join(words)})" if words else name] if name else words


def _unboxed(value: Any) -> Any:
    """NumPy's and JAX's scalars as Python's."""
    numeric = getattr(getattr(value, "dtype", None), "kind", "") in tuple("biuf")
    return value.item() if numeric and getattr(value, "shape", None) == () else value


def _name_and_parts(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, functools.partial):
        return "", [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, tuple):
        # An optax optimizer is (init, update). Only one whose state holds its arguments keeps them from `update`.
        injected = "inject" in getattr(getattr(value, "init", None), "__qualname__", "")
        return "", [value.update] if hasattr(value, "update") and not injected else list(value)
    if dataclasses.is_dataclass(value):
        return type(value).__name__, [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if inspect.isfunction(function := inspect.unwrap(value) if callable(value) else None):
        parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                parts.append(cell.cell_contents)
        if not str(function.__module__).startswith("optax."):
            return function.__name__, parts
        # optax's lists and dicts hold arguments. A user's may hold anything, and may change.
        parts = [tuple(p.values()) if isinstance(p, dict) else tuple(p) if isinstance(p, list) else p for p in parts]
        return function.__qualname__.partition(".")[0].removeprefix("with_extra_args_support"), parts
    if type(value).__module__.startswith("optax."):
        return type(value).__name__, list(getattr(value, "__dict__", {}).values())
    return type(value).__name__ if callable(value) else "", []
