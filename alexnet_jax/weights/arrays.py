"""A file's tensors are views of the mapped file until they are checked. Then each is copied, once."""

import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import Node, Shape

FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)
DAMAGED = "it is damaged or cut short. Fetch or save it again"
ALIGNMENT = 64  # bytes: JAX on a CPU does not copy an array that is so aligned


class Unusable(UserError):
    """What is wrong with a file, and the fix. `read_weights` puts the file's name before it."""


def untranslatable(node: Node, target: str) -> UserError:
    kind = getattr(node.layer, "kind", node.name)
    return UserError(f"{kind} ({node.name}) is a Flax layer of your own, which {target} lacks. Export as .safetensors.")


def map_file(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def first_misfit(tensors: dict[str, Any], shapes: dict[str, Shape]) -> str | None:
    """Why the tensors are not floats of exactly these shapes, if they are not."""
    for key, tensor in tensors.items():
        if key not in shapes:
            return f"{key[:100]!r} is not expected"
        if not isinstance(tensor, np.ndarray) or tensor.dtype not in FLOATS:
            return f"{key} does not hold floating-point numbers"
        if tensor.shape != shapes[key]:
            return f"{key} has shape {tensor.shape}, not {shapes[key]}"
    return next((f"{key} is missing" for key in shapes if key not in tensors), None)


def aligned_copy(view: np.ndarray) -> np.ndarray:
    """A contiguous float32 copy. It is read-only, because a device array may come to share its memory."""
    if not view.ndim:
        return aligned_copy(view[None]).reshape(())
    size = 4 * math.prod(view.shape)
    room = np.empty(size + ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % ALIGNMENT :][:size].view(np.float32).reshape(view.shape)
    # A dense layer is transposed five times as fast in strips that fit the cache.
    strip = view.shape[-1] if view.strides[-1] == view.itemsize else 16
    for start in range(0, view.shape[-1], strip):
        copy[..., start : start + strip] = view[..., start : start + strip]
    copy.flags.writeable = False
    return copy
