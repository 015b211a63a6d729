"""CIFAR-10's two official forms, binary and Python, as archives or unpacked."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_jax import pickles
from alexnet_jax.data.sources.listing import Example, File, Listing
from alexnet_jax.download import download
from alexnet_jax.errors import UserError

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BATCH = re.compile(r"(^|/)(data_batch_\d|test_batch)(\.bin)?$")
PIXELS = 3 * 32 * 32


def download_cifar10() -> Path:
    return download(URL, checksum=SHA256)


def cifar(files: list[File]) -> Listing:
    listing: Listing = {}
    # By batch, so that a folder with both forms gives each image once.
    for batch, file in {f.base.removesuffix(".bin"): f for f in files if BATCH.search(f.name)}.items():
        try:
            pixels, labels = _binary(file) if file.name.endswith(".bin") else _pickled(file)
            images = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            names = [dict(enumerate(CLASSES))[label] for label in labels]
            examples = [
                Example(File(f"{batch}/{i:05d}", image.copy), name)
                for i, (image, name) in enumerate(zip(images, names, strict=True))
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{file.name} is damaged, or is not a batch of CIFAR-10. Fetch it again.") from error
        listing.setdefault("test" if batch == "test_batch" else "train", []).extend(examples)
    return {split: examples for split, examples in listing.items() if examples}


def _binary(file: File) -> tuple[bytes, list[int]]:
    records = np.frombuffer(file.read(), np.uint8).reshape(-1, 1 + PIXELS)
    return records[:, 1:].tobytes(), records[:, 0].tolist()


class _Pickled:
    """Stands in for an array or its type, so that NumPy never acts on the sizes that a pickle claims."""

    def __init__(self, content: Any = None, *arguments: Any) -> None:
        self.content = content

    def __setstate__(self, state: tuple) -> None:
        self.content = state[-1]


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_ALLOWED = {
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): _Pickled,
    ("_codecs", "encode"): _latin1,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Pickled for core in ("core", "_core")},
    **{(f"numpy.{core}.numeric", "_frombuffer"): _Pickled for core in ("core", "_core")},
}


def _pickled(file: File) -> tuple[bytes, list[int]]:
    stream = io.BytesIO(file.read())
    stream.name = file.name
    batch = pickles.load(stream, _ALLOWED)
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    pixels = batch["data"].content  # text in the official files, which Python 2 wrote
    return _latin1(pixels) if isinstance(pixels, str) else pixels, batch["labels"]
