"""A user's object in words, which a run records so that it notices when another takes its place."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def describe(value: Any) -> str:
    """The names of its functions and classes, and the numbers that they were made with.

    optax.sgd(0.1) is `chain(identity, scale(-0.1))`. Arrays, lists, globals and a function's code are not looked at.
    """
    table = hasattr(value, "head")  # whose layers spell themselves out
    return repr(value) if table else ", ".join(_words(value, ()))


def _words(value: Any, above: tuple[int, ...]) -> Iterator[str]:
    if id(value) in above:
        return
    name, parts = "", []
    if isinstance(value, int | float) and not isinstance(value, bool):
        yield f"{value:.7g}"
    elif isinstance(value, type):
        yield value.__name__
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, tuple):  # an optax optimizer is (init, update), and `update` knows all that `init` does
        parts = [value.update] if hasattr(value, "update") else list(value)
    elif dataclasses.is_dataclass(value):
        name, parts = type(value).__name__, [getattr(value, f.name, None) for f in dataclasses.fields(value)]
    elif inspect.isfunction(function := inspect.unwrap(value) if callable(value) else None):
        inside_optax = function.__module__.startswith("optax.")
        name = function.__qualname__.partition(".")[0] if inside_optax else function.__name__
        name = "" if name == "with_extra_args_support" else name
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                parts.append(cell.cell_contents)
        parts += function.__defaults__ or ()
        if inside_optax:  # whose lists and dicts hold arguments. A user's may hold anything, and may change
            parts = [
                tuple(p.values() if isinstance(p, dict) else p) if isinstance(p, dict | list) else p for p in parts
            ]
    elif type(value).__module__.startswith("optax."):
        name, parts = type(value).__name__, list(getattr(value, "__dict__", {}).values())
    elif callable(value):
        yield type(value).__name__
    words = [word for part in parts for word in _words(part, (*above, id(value)))]
    yield from [f"{name}({', '.join(words)})" if words else name] if name else words
