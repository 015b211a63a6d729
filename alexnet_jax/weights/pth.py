"""What `torch.save` writes, in any of its three containers, read without PyTorch and without running code."""

import math
import re
import struct
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from alexnet_jax import pickles
from alexnet_jax.weights.arrays import DAMAGED, Unusable, map_file

MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of the container that came before PyTorch 1.6
MAX_KEY = 400  # characters in an entry's dotted name, which also bounds the depth
MODULE_PARTS = ("_modules", "_parameters", "_buffers")  # a pickled nn.Module's dicts, which its state dict merges
# Safety does not rest on this list, since nothing is imported. But such a file is an attack, and its user should know.
HOSTILE = re.compile(
    r"(os|posix|nt|subprocess|sys|shutil|socket|runpy|importlib|pty|ctypes|_?io|webbrowser)\..*"
    r"|(builtins|__builtin__)\.(eval|exec|execfile|compile|open|__import__)"
)

type Spans = dict[Any, slice]  # where each storage's bytes lie in the file


@dataclass(frozen=True)
class Storage:
    key: str | int
    dtype: np.dtype
    start: int  # in elements: old files have views of storages


@dataclass(frozen=True)
class Tensor:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Inert(dict):
    """Stands in for any class, function or object. It keeps the items and attributes that it is given, as data."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Inert":
        return Inert()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, item: Any) -> None:
        """A subclass of list is filled this way."""


class Variable:
    """A parameter from before PyTorch 0.4. Its tensor is its first argument, or comes first in its state."""

    data: Tensor | None = None

    def __init__(self, data: Tensor | None = None, *_: Any) -> None:
        self.data = data

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.data = self.data or state[0]


_STORAGES = {
    **{"Float": "<f4", "Double": "<f8", "Half": "<f2", "BFloat16": ml_dtypes.bfloat16},
    **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?", "Untyped": "u1"},
    **{"ComplexFloat": "<c8", "ComplexDouble": "<c16", "QInt8": "i1", "QUInt8": "u1", "QInt32": "<i4"},
}
ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor"): Tensor,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: Tensor(*fields[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _subclass, fields, _state: rebuild(*fields),
    ("torch.nn.parameter", "Parameter"): Variable,
    ("torch.autograd.variable", "Variable"): Variable,
    **{
        (module, f"{name}Storage"): np.dtype(dtype)
        for name, dtype in _STORAGES.items()
        for module in ("torch", "torch.cuda", "torch.storage")
    },
}


def is_pth(opening: bytes) -> bool:
    """By a file's first 512 bytes: a zip, a pickle or a tar."""
    return opening.startswith((b"PK", b"\x80")) or opening[257:262] == b"ustar"


def read_pth(path: Path) -> dict[str, Any]:
    """Every tensor, dict and list in a checkpoint, at any depth, by its dotted name. Tensors are views of the file."""
    with path.open("rb") as file:
        container = {b"P": _read_zip, b"\x80": _read_legacy}.get(file.peek(1)[:1], _read_tar)
        try:
            (saved, spans), data = container(file), map_file(path)
            entries: dict[str, Any] = {}
            for key, value in _walk(saved, "", set()):
                if isinstance(value, Tensor) and isinstance(entries.get(key), np.ndarray):  # {"a.b": x, "a": {"b": y}}
                    raise Unusable(f"it has {key!r} twice. Save one model's weights")
                entries[key] = _view(value, data[spans[value.storage.key]]) if isinstance(value, Tensor) else value
            return entries
        except pickles.Forbidden as error:
            raise Unusable(
                f"it asks for {error.name!r}, which could run code. "
                "Save the weights alone: torch.save(model.state_dict(), path)"
            ) from error
        except Unusable:
            raise
        except Exception as error:  # damaged bytes can raise anything
            raise Unusable(DAMAGED) from error


def _walk(container: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each container is entered once, because a pickle may hold a loop."""
    if not isinstance(container, dict | list | tuple) or id(container) in seen:
        return
    seen.add(id(container))
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        value = value.data if isinstance(value, Variable) else value
        if not (isinstance(value, Tensor | dict | list | tuple) and isinstance(key, str | int)):
            continue
        if key in MODULE_PARTS:
            yield from _walk(value, prefix, seen)
        elif len(prefix) + len(str(key)) <= MAX_KEY:
            yield f"{prefix}{key}", value
            yield from _walk(value, f"{prefix}{key}.", seen)


def _load(file: BinaryIO, persistent: Callable[[Any], Any] | None = None) -> Any:
    return pickles.load(file, ALLOWED, persistent, stand_in=lambda name: None if HOSTILE.fullmatch(name) else Inert)


def _unpickle(file: BinaryIO) -> tuple[Any, dict[str, np.dtype]]:
    """The next pickle, and the type of each storage that it mentions."""
    dtypes = {}

    def persistent(reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":  # an nn.Module's class, with its source
            return Inert
        _, dtype, key, _device, _size, *view = reference
        dtypes[key] = dtype
        return Storage(key, dtype, view[0][1] if any(view) else 0)

    return _load(file, persistent), dtypes


def _read_zip(file: BinaryIO) -> tuple[Any, Spans]:
    """NAME/data.pkl, and each storage's bytes in NAME/data/KEY. Returns the pickle and where storages lie."""
    spans = {}
    for entry in zipfile.ZipFile(file).infolist():
        if entry.compress_type != zipfile.ZIP_STORED:
            raise Unusable("it is a compressed archive. Unpack it, and give the weights file inside")
        file.seek(entry.header_offset + 26)  # the lengths of the name and the padding, which come next
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[entry.filename.partition("/")[2].removeprefix("data/")] = slice(start, start + entry.file_size)
    if "data.pkl" not in spans:
        raise Unusable("it is an archive that torch.save did not write. Give a .pth or .safetensors file")
    if "byteorder" in spans:
        file.seek(spans["byteorder"].start)
        if file.read(3) == b"big":
            raise Unusable("it was saved on a big-endian machine. Save it as .safetensors there")
    file.seek(spans["data.pkl"].start)
    return _unpickle(file)[0], spans


def _read_legacy(file: BinaryIO) -> tuple[Any, Spans]:
    """Five pickles, the last listing the storages. Each of those follows."""
    if pickles.load(file, ALLOWED) != MAGIC:
        raise Unusable("it is a pickle that torch.save did not write. Give a .pth or .safetensors file")
    _version, _system, (saved, dtypes), (keys, _) = (_unpickle(file) for _ in range(4))
    return saved, {key: _pass_storage(file, dtypes[key]) for key in keys}


def _read_tar(file: BinaryIO) -> tuple[Any, Spans]:
    """PyTorch 0.1's: the member `storages`, then `tensors` that view them, then `pickle`, which refers to both."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        starts = {member.name: member.offset_data for member in archive}
    if not {"storages", "tensors", "pickle"} <= starts.keys():
        raise Unusable("it is an archive that torch.save did not write, or is cut short. Unpack it, or fetch it again")
    objects: dict[int, Any] = {}
    spans = {}
    file.seek(starts["storages"])
    for _ in range(_load(file)):
        key, _device, dtype = _load(file)
        objects[key], spans[key] = Storage(key, dtype, 0), _pass_storage(file, dtype)
    for key, root, start, _size in _load(file):
        objects[key] = replace(objects[root], start=start)
    file.seek(starts["tensors"])
    for _ in range(_load(file)):
        key, storage, _type = _load(file)
        (axes,) = struct.unpack("<B7x", file.read(8))
        *sizes, offset = struct.unpack(f"<{2 * axes + 1}q", file.read(8 * (2 * axes + 1)))
        objects[key] = Tensor(objects[storage], offset, tuple(sizes[:axes]), tuple(sizes[axes:]))
    file.seek(starts["pickle"])
    return _load(file, lambda key: Inert if isinstance(key, tuple) else objects[int(key)]), spans


def _pass_storage(file: BinaryIO, dtype: np.dtype) -> slice:
    """Moves past a storage, which is its length and its bytes."""
    (count,) = struct.unpack("<Q", file.read(8))
    return slice(file.tell(), file.seek(count * dtype.itemsize, 1))


def _view(tensor: Tensor, data: np.ndarray) -> np.ndarray | None:
    """None for an empty tensor, and for an expanded one, whose strides of zero let a few bytes claim any size."""
    if 0 in tensor.shape:
        return None
    elements = data.view(tensor.storage.dtype)[tensor.storage.start + tensor.offset :]
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    if min(tensor.offset, 0, *tensor.strides) < 0 or reach >= len(elements):
        raise ValueError("a tensor is larger than its storage")
    if math.prod(tensor.shape) > len(elements):
        return None
    strides = [stride * elements.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, elements.dtype, elements.view(np.uint8), strides=strides)
