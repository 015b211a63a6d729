"""From what the user typed as DATA to a source."""

from pathlib import Path

import xxhash

from alexnet_jax.data.sources import shapes
from alexnet_jax.data.sources.folders import class_folders
from alexnet_jax.data.sources.listing import Source, folder_files
from alexnet_jax.errors import UserError


def locate(data: str) -> Source:
    if data == "shapes":
        return Source(data, xxhash.xxh3_64_hexdigest(Path(shapes.__file__).read_bytes()), shapes.shapes)
    path = Path(data).expanduser().resolve()
    if not path.exists():
        raise UserError(
            f"No data at {data}. Give a folder, an archive, a pack, tfds:NAME, cifar10 or shapes."
        )
    files = folder_files(path)
    stamp = xxhash.xxh3_64()
    for file in files:
        status = Path(str(file.content)).stat()
        stamp.update(ascii((file.content, status.st_size, status.st_mtime_ns)).encode())
    return Source(path.name, stamp.hexdigest(), lambda: class_folders(files))
