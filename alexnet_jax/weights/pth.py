"""What `torch.save` writes, in either of its containers, read without PyTorch and without running code."""

import math
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from alexnet_jax import pickles
from alexnet_jax.weights.arrays import DAMAGED, Unusable, map_file

MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of the container that came before PyTorch 1.6
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: np.dtype
    start: int  # in elements: the oldest files have views of storages


@dataclass(frozen=True)
class Tensor:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Ignored(dict):
    """Stands in for what a training checkpoint keeps beside its weights."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_STORAGES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": ml_dtypes.bfloat16,
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}
_BYSTANDERS = """argparse.Namespace collections.Counter collections.defaultdict torch.device torch.Size
    numpy.dtype numpy.ndarray numpy.core.multiarray.scalar numpy.core.multiarray._reconstruct
    numpy._core.multiarray.scalar numpy._core.multiarray._reconstruct _codecs.encode
    pathlib.PosixPath pathlib.WindowsPath pathlib._local.PosixPath pathlib._local.WindowsPath
    __builtin__.dict __builtin__.list __builtin__.set __builtin__.bytes builtins.dict builtins.list"""
ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor"): Tensor,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: Tensor(*fields[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    **{
        (module, f"{name}Storage"): np.dtype(dtype)
        for name, dtype in _STORAGES.items()
        for module in ("torch", "torch.cuda")
    },
    **{(name.rpartition(".")[0], name.rpartition(".")[2]): Ignored for name in _BYSTANDERS.split()},
}


def read_pth(path: Path) -> dict[str, Any]:
    """The state dict, bare or inside a checkpoint. Its tensors are views of the file."""
    with path.open("rb") as file:
        container = _read_zip if file.peek(2).startswith(b"PK") else _read_legacy
        try:
            saved, spans = container(file)
            while isinstance(saved, dict) and (inner := _inner(saved)):
                saved = saved.pop(inner)  # popped, because a pickle may hold a loop
            if not isinstance(saved, dict):
                raise Unusable("it holds no state dict. Save one: torch.save(model.state_dict(), path)")
            data = map_file(path)
            return {
                key: _view(value, data[spans[value.storage.key]]) if isinstance(value, Tensor) else value
                for key, value in saved.items()
                if isinstance(key, str)
            }
        except pickles.Forbidden as error:
            raise Unusable(
                f"it asks for {error.name!r}, which could run code. "
                "Save the weights alone: torch.save(model.state_dict(), path)"
            ) from error
        except Unusable:
            raise
        except Exception as error:  # damaged bytes can raise anything
            raise Unusable(DAMAGED) from error


def _inner(saved: dict[str, Any]) -> str | None:
    return next((key for key in CHECKPOINT_KEYS if isinstance(saved.get(key), dict)), None)


def _unpickle(file: BinaryIO) -> tuple[Any, dict[str, np.dtype]]:
    """The next pickle, and the type of each storage that it mentions."""
    dtypes = {}

    def storage(reference: tuple[Any, ...]) -> Storage:
        _, dtype, key, _device, _size, *view = reference
        dtypes[key] = dtype
        return Storage(key, dtype, view[0][1] if any(view) else 0)

    return pickles.load(file, ALLOWED, storage), dtypes


def _read_zip(file: BinaryIO) -> tuple[Any, dict[str, slice]]:
    """NAME/data.pkl, and each storage's bytes in NAME/data/KEY. Returns the pickle and where storages lie."""
    spans = {}
    for entry in zipfile.ZipFile(file).infolist():
        if entry.compress_type != zipfile.ZIP_STORED:
            raise Unusable("it is a compressed archive. Unpack it, and give the weights file inside")
        file.seek(entry.header_offset + 26)  # the lengths of the name and the padding, which come next
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[entry.filename.partition("/")[2].removeprefix("data/")] = slice(start, start + entry.file_size)
    if "byteorder" in spans:
        file.seek(spans["byteorder"].start)
        if file.read(3) == b"big":
            raise Unusable("it was saved on a big-endian machine. Save it as .safetensors there")
    file.seek(spans["data.pkl"].start)
    return _unpickle(file)[0], spans


def _read_legacy(file: BinaryIO) -> tuple[Any, dict[str, slice]]:
    """Five pickles, the last listing the storages. Each of those follows, as its length and its bytes."""
    if _unpickle(file)[0] != MAGIC:
        raise Unusable("it is a pickle that torch.save did not write. Give a .pth or .safetensors file")
    _version, _system, (saved, dtypes), (keys, _) = (_unpickle(file) for _ in range(4))
    spans = {}
    for key in keys:
        (count,) = struct.unpack("<Q", file.read(8))
        spans[key] = slice(file.tell(), file.seek(count * dtypes[key].itemsize, 1))
    return saved, spans


def _view(tensor: Tensor, data: np.ndarray) -> np.ndarray:
    elements = data.view(tensor.storage.dtype)[tensor.storage.start + tensor.offset :]
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    # Strides of zero would let a few bytes claim any size.
    if min(tensor.offset, 0, *tensor.strides) < 0 or max(reach + 1, math.prod(tensor.shape)) > len(elements):
        raise ValueError("a tensor is larger than its storage")
    strides = [stride * elements.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, elements.dtype, elements.view(np.uint8), strides=strides)
