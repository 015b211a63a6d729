"""Writes checkpoints in PyTorch's containers without PyTorch. oracle.py checks that PyTorch reads them."""

import io
import pickle
import struct
import tarfile
from dataclasses import dataclass

import numpy as np


@dataclass
class Name:
    """Pickled as a reference to a class or function, which need not exist here."""

    dotted: str


@dataclass
class Call:
    function: str
    arguments: tuple = ()
    state: object = None


@dataclass
class Reference:
    key: object


FLOATS = Name("torch.FloatStorage")


def dumps(value, tensor=None):
    """`tensor(array)` gives what is pickled in an array's place."""

    class Pickler(pickle._Pickler):
        def persistent_id(self, value):
            return value.key if isinstance(value, Reference) else None

        def save(self, value, save_persistent_id=True):
            match tensor(value) if isinstance(value, np.ndarray) else value:
                case Name(dotted):
                    self.write(pickle.GLOBAL + "{0}\n{2}\n".format(*dotted.rpartition(".")).encode())
                case Call(function, arguments, state):
                    self.save(Name(function))
                    self.save(arguments)
                    self.write(pickle.REDUCE)
                    if state is not None:
                        self.save(state)
                        self.write(pickle.BUILD)
                case other:
                    super().save(other, save_persistent_id)

    Pickler(file := io.BytesIO(), 2).dump(value)
    return file.getvalue()


def _strides(array):
    return tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))


def _storage(array):
    return struct.pack("<q", array.size) + array.astype("<f4").tobytes()


def save(checkpoint, path):
    """As `torch.save` did before PyTorch 1.6."""
    arrays = {}

    def tensor(array):
        arrays[key := str(id(array))] = array
        storage = Reference(("storage", FLOATS, key, "cpu", array.size, None))
        return Call("torch._utils._rebuild_tensor_v2", (storage, 0, array.shape, _strides(array), False, None))

    head = b"".join(dumps(part, tensor) for part in (0x1950A86A20F9469CFC6C, 1001, {}, checkpoint))
    path.write_bytes(head + dumps(list(arrays)) + b"".join(map(_storage, arrays.values())))
    return path


def save_tar(checkpoint, path):
    """As PyTorch 0.1 did. Each tensor lies one element into a view, which lies two elements into its storage."""
    arrays = []

    def tensor(array):
        arrays.append(array)
        return Reference(str(3 * len(arrays) - 1))

    members = {"pickle": dumps(checkpoint, tensor), "storages": dumps(len(arrays)), "tensors": dumps(len(arrays))}
    for i, array in enumerate(arrays):
        members["storages"] += dumps((3 * i, "cpu", FLOATS)) + _storage(np.append([9, 9, 9], array))
        members["tensors"] += dumps((3 * i + 2, 3 * i + 1, Name("torch.FloatTensor")))
        members["tensors"] += struct.pack(f"<{2 * array.ndim + 2}q", array.ndim, *array.shape, *_strides(array), 1)
    members["storages"] += dumps([(3 * i + 1, 3 * i, 2, array.size + 1) for i, array in enumerate(arrays)])
    with tarfile.open(path, "w:", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
