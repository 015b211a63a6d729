"""The safetensors container: the header's length, the header as JSON, and the tensors' bytes."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import xxhash

from alexnet_jax.weights.arrays import DAMAGED, FLOATS, Unusable, map_file

DTYPES = dict(zip(("F32", "F16", "BF16", "F64"), FLOATS, strict=True))
CHECKSUM = "alexnet_jax_checksum"


def read_safetensors(path: Path) -> tuple[dict[str, np.ndarray | None], dict[str, str]]:
    """Views of the file's tensors (None for those that are not floats), and its metadata. A checksum is checked."""
    try:
        # The library checks every size and offset against the file. Its own arrays would cost a copy.
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata, keys = file.metadata() or {}, file.keys()
        data = map_file(path)
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start].tobytes())
        tensors = dict.fromkeys(keys)
        for key in keys:
            if dtype := DTYPES.get(header[key]["dtype"]):
                span = slice(*header[key]["data_offsets"])
                tensors[key] = data[start:][span].view(dtype).reshape(header[key]["shape"])
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise Unusable(DAMAGED) from error
    if (stated := metadata.pop(CHECKSUM, None)) and stated != _checksum(tensors, metadata):
        raise Unusable("its checksum does not match, so it was damaged or edited. Fetch or save it again")
    return tensors, metadata


def write_safetensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """As float32. The library's writer shuffles the metadata, so equal weights would not give equal files."""
    tensors = {key: np.asarray(tensor, "<f4", order="C") for key, tensor in tensors.items()}
    header: dict[str, object] = {"__metadata__": metadata | {CHECKSUM: _checksum(tensors, metadata)}}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + 4 * tensor.size
        header[key] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(tensor.data)


def _checksum(tensors: Mapping[str, np.ndarray | None], metadata: dict[str, str]) -> str:
    """XXH3 of the metadata and of each tensor's key and bytes, whatever their order in the file. A JSON string."""
    digest = xxhash.xxh3_64(json.dumps([metadata, sorted(tensors)], sort_keys=True).encode())
    for _, tensor in sorted(tensors.items()):
        digest.update(b"" if tensor is None else tensor.reshape(-1).view(np.uint8).data)
    return json.dumps(digest.hexdigest())
