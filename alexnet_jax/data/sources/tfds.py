"""TensorFlow Datasets' image classification sets, without TensorFlow."""

import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from alexnet_jax.console import note, progress
from alexnet_jax.data.sources.listing import SPLIT_NAMES, Example, File, Listing
from alexnet_jax.errors import UserError

INFO = "dataset_info.json"


def _tfds() -> Any:
    import tensorflow_datasets as tfds  # late: it takes seconds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or it asks a bucket about sets that are on the disk
    return tfds


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def prepared_folder(name: str) -> Path:
    """Where a set lies under TFDS_DATA_DIR, once TFDS has fetched and prepared it if need be."""
    tfds, root = _tfds(), os.environ.get("TFDS_DATA_DIR")  # TFDS itself looks only when it is imported
    try:
        try:
            return Path(tfds.core.read_only_builder.builder_from_files(name, data_dir=root).data_dir)
        except tfds.core.DatasetNotFoundError:
            builder = tfds.builder(name, data_dir=root, file_format="array_record")
        if builder.name == "imagenet2012":
            raise UserError(
                f"tfds:{name} is not prepared in {builder.data_dir_root}, and preparing it needs TensorFlow. "
                "There is no need: run `alexnet prepare FOLDER` on the folder of ImageNet's three archives."
            )
        _columns(builder)
        note(f"Preparing tfds:{name} in {builder.data_dir}")
        with redirect_stdout(sys.stderr):  # standard output may be carrying JSON
            builder.download_and_prepare()
        return Path(builder.data_dir)
    except UserError:
        raise
    except tfds.core.DatasetNotFoundError as error:
        raise UserError(f"TFDS has no set named {name}. Check the name, and TFDS_DATA_DIR.") from error
    except ImportError as error:
        raise UserError(
            f"TFDS needs {(module := _missing_module(error))} to prepare {name}. "
            f"Run `{sys.executable} -m pip install {module}`, and then this command again."
        ) from error
    except Exception as error:  # a builder is anyone's code, and it downloads
        raise UserError(f"TFDS could not prepare {name}: {_first_line(error)}.") from error


def _missing_module(error: BaseException) -> str:
    """TFDS wraps the error that has the name."""
    while not getattr(error, "name", None) and error.__context__:
        error = error.__context__
    return (getattr(error, "name", None) or "tensorflow").partition(".")[0]


def _columns(builder: Any) -> tuple[str, str]:
    """The features that hold the image and its class."""
    kinds, features = _tfds().features, builder.info.features
    preferred = [*(builder.info.supervised_keys or ()), "image", "label", *features.keys()]
    keys = [key for key in preferred if isinstance(key, str) and key in features]
    images = [key for key in keys if isinstance(features[key], kinds.Image)]
    labels = [key for key in keys if isinstance(features[key], kinds.ClassLabel)]
    if not (images and labels):
        raise UserError(f"tfds:{builder.name} has no image with a class label. Choose a classification set.")
    return images[0], labels[0]


def prepared_set(folder: Path) -> Listing:
    with _explained(folder):
        builder = _tfds().builder_from_directory(folder)
        image, label = _columns(builder)
        features = builder.info.features
        decoders = {image: _tfds().decode.SkipDecoding()}

    def picture(record: Callable[[], bytes]) -> bytes:
        with _explained(folder):
            return features.deserialize_example_np(record(), decoders=decoders)[image]

    listing: Listing = {}
    classes = features[label].names
    for split, info in builder.info.splits.items():
        if split not in SPLIT_NAMES:
            note(f"Left out the split {split}, which is not train, validation or test.")
            continue
        with _explained(folder), progress(f"Listing {split}", info.num_examples) as advance:
            for i, record in enumerate(_records(builder, split)):
                content = record()
                number = int(features.deserialize_example_np(content, decoders=decoders)[label])
                if number >= 0:  # test labels that are kept secret are -1
                    file = File(f"{split}/{i:08d}", partial(picture, record), len(content))
                    listing.setdefault(SPLIT_NAMES[split], []).append(Example(file, classes[number]))
                advance(1)
    return listing


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # protobuf, ArrayRecord and TFDS each have their own
        shards = "TFRecord" if any(folder.glob("*.tfrecord*")) else "ArrayRecord"
        name = folder.parent.name
        raise UserError(
            f"Cannot read the {shards} set in {folder} ({_first_line(error)}). Move it away, "
            f"and prepare it again with `tfds build {name} --file_format=array_record`."
        ) from error


def _records(builder: Any, split: str) -> Iterator[Callable[[], bytes]]:
    """A reader of each serialised example."""
    if builder.info.file_format.value != "tfrecord":
        source = builder.as_data_source(split, deserialize_method=_tfds().decode.DeserializeMethod.RAW_BYTES)
        yield from (partial(source.__getitem__, i) for i in range(len(source)))
        return
    # TFDS has no data source for TFRecords. Each is its length, a checksum, the example and another checksum.
    for shard in builder.info.splits[split].file_instructions:
        offset = 0
        for _ in range(shard.examples_in_shard):
            (length,) = struct.unpack("<Q", _read(shard.filename, offset, 8))
            yield partial(_read, shard.filename, offset + 12, length)
            offset += length + 16


def _read(path: str, offset: int, length: int) -> bytes:
    with Path(path).open("rb") as file:
        if offset + length > file.seek(0, os.SEEK_END):
            raise EOFError(f"{Path(path).name} ends early")
        file.seek(offset)
        return file.read(length)
