"""Reading a pickle from anywhere without running its code."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

from alexnet_jax.errors import UserError

MAX_NESTING = 10_000  # tuples within a tuple, repeats counted: a few bytes could make one that takes years to hash
TUPLE_CODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3


class Forbidden(UserError):
    """The pickle names something that is not on the allow-list."""

    def __init__(self, file: str, name: str) -> None:
        super().__init__(file, name)
        self.file, self.name = file, name[:100]

    def __str__(self) -> str:
        return f"{self.file} asks for {self.name!r}, which could run code. Use a file that holds only data."


def load(
    file: BinaryIO,
    allowed: Mapping[tuple[str, str], Any],
    persistent_load: Callable[[Any], Any] | None = None,
    encoding: str = "latin1",
    stand_in: Callable[[str], Any] | None = None,
) -> Any:
    """The next pickle in `file`. It can import nothing: each (module, name) is looked up in `allowed`.

    Any other name is refused, unless `stand_in("module.name")` gives something to put in its place.
    """
    name = getattr(file, "name", None) or "The file"

    nesting: dict[int, int] = {}  # by a tuple's id

    # The Python unpickler, because one damaged index makes the C one fill gigabytes of memory.
    class Unpickler(pickle._Unpickler):
        stack: list[Any]
        read: Callable[[int], bytes]

        def find_class(self, module: str, attribute: str) -> Any:
            if (module, attribute) in allowed:
                return allowed[module, attribute]
            if stand_in and (inert := stand_in(f"{module}.{attribute}")):
                return inert
            if not self.read(1):
                raise EOFError  # the name itself was cut short
            raise Forbidden(name, f"{module}.{attribute}")

        def build(self) -> None:
            if any(self.stack[-2] is shared for shared in allowed.values()):
                raise pickle.UnpicklingError("it would alter an allowed class or function")
            pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

        def read_bytearray(self) -> None:
            """Unlike the stock one, takes no memory for bytes that are only claimed."""
            self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

        def read_tuple(self, code: int) -> None:
            pickle._Unpickler.dispatch[code](self)  # type: ignore[arg-type]
            made = self.stack[-1]
            nesting[id(made)] = sum(1 + nesting.get(id(part), 0) for part in made if type(part) is tuple)
            if nesting[id(made)] > MAX_NESTING:
                raise pickle.UnpicklingError("its tuples are nested too deeply")

    ours: dict[int, Any] = {pickle.BUILD[0]: Unpickler.build, pickle.BYTEARRAY8[0]: Unpickler.read_bytearray}
    ours |= {code: partial(Unpickler.read_tuple, code=code) for code in TUPLE_CODES}
    Unpickler.dispatch = pickle._Unpickler.dispatch | ours

    unpickler = Unpickler(file, encoding=encoding)
    if persistent_load:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except UserError:
        raise
    except Exception as error:  # damaged bytes can raise anything
        raise UserError(
            f"{name} is damaged or is not a pickle ({type(error).__name__}). Fetch or save it again."
        ) from error
