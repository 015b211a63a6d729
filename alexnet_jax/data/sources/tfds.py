"""TensorFlow Datasets' image classification sets, without TensorFlow."""

import importlib.util
import json
import os
import shlex
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from alexnet_jax.config import Input
from alexnet_jax.console import note, progress
from alexnet_jax.data.sources.listing import Example, File, Listing, Reading, left_out, some
from alexnet_jax.data.sources.naming import is_plain_split, splits_of
from alexnet_jax.errors import UserError

INFO = "dataset_info.json"
# TensorFlow 2.22 admits NumPy 2.6, and then cannot be imported.
PREPARING_NEEDS = ("tensorflow", "tensorflow-datasets", "importlib_resources", "pillow", "numpy<2.6")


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
        _columns(builder, Input())
        # TFDS unpacks and opens its downloads through TensorFlow, and finds that out only after fetching them.
        published = type(builder).__module__.startswith("tensorflow_datasets.") or builder.url_infos
        if published and not importlib.util.find_spec("tensorflow"):
            raise UserError(_needs_tensorflow(name, str(builder.data_dir_root)))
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


def _needs_tensorflow(name: str, root: str) -> str:
    """The commands use an environment of their own, so that TensorFlow's pins cannot disturb JAX's."""
    build = f"tfds.builder({json.dumps(name)}, data_dir={json.dumps(root, ensure_ascii=False)}).download_and_prepare()"
    commands = [
        [sys.executable, "-m", "venv", "tfds-env"],
        ["tfds-env/bin/pip", "install", *PREPARING_NEEDS],
        ["tfds-env/bin/python", "-c", f"import tensorflow_datasets as tfds; {build}"],
    ]
    instead = " Or give `--data cifar10`, which needs neither." if name == "cifar10" else ""
    return (
        f"tfds:{name} is not prepared, and TFDS needs TensorFlow for that. "
        f"Run `{' && '.join(map(shlex.join, commands))}`, and then this command again.{instead}"
    )


def _missing_module(error: BaseException) -> str:
    """TFDS wraps the error that has the name."""
    while not getattr(error, "name", None) and error.__context__:
        error = error.__context__
    return (getattr(error, "name", None) or "tensorflow").partition(".")[0]


def _columns(builder: Any, input: Input) -> tuple[str, str]:
    """The features that hold the image and its class."""
    kinds, features = _tfds().features, builder.info.features
    preferred = [*(builder.info.supervised_keys or ()), "image", "label", *features.keys()]
    keys = [key for key in preferred if isinstance(key, str) and key in features]
    images = [key for key in keys if isinstance(features[key], kinds.Image)]
    labels = [key for key in keys if isinstance(features[key], kinds.ClassLabel)]
    if not (images and labels):
        raise UserError(f"tfds:{builder.name} has no image with a class label. Choose a classification set.")
    for wanted, found in ((input.file_column, images), (input.label_column, labels)):
        if wanted not in (None, *found):
            raise UserError(
                f"tfds:{builder.name} has no such feature as {wanted}. Choose from {some(dict.fromkeys(found))}."
            )
    return input.file_column or images[0], input.label_column or labels[0]


def prepared_set(folder: Path, input: Input) -> Reading:
    with _explained(folder):
        builder = _tfds().builder_from_directory(folder)
        image, label = _columns(builder, input)
        features = builder.info.features
        decoders = {image: _tfds().decode.SkipDecoding()}

    def picture(record: Callable[[], bytes]) -> bytes:
        with _explained(folder):
            return features.deserialize_example_np(record(), decoders=decoders)[image]

    listing: Listing = {}
    classes, splits = features[label].names, splits_of(filter(is_plain_split, builder.info.splits))
    notes, unlabelled = [], []
    for split, info in builder.info.splits.items():
        if split not in splits:
            notes.append(f"Left out the split {split}, which is not train, validation or test.")
            continue
        with _explained(folder), progress(f"Listing {split}", info.num_examples) as advance:
            for i, record in enumerate(_records(builder, split)):
                content = record()
                number = int(features.deserialize_example_np(content, decoders=decoders)[label])
                if number >= 0:  # test labels that are kept secret are -1
                    file = File(f"{split}/{i:08d}", partial(picture, record), len(content))
                    listing.setdefault(splits[split], []).append(Example(file, classes[number]))
                else:
                    unlabelled.append(f"{split}/{i:08d}")
                advance(1)
    return Reading(listing, f"the feature {label}", notes + left_out(unlabelled, "with no label"))


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # protobuf, ArrayRecord and TFDS each have their own
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {folder}: {error.strerror}. Check its disk, and that it is whole.") from error
        shards = "TFRecord" if any(folder.glob("*.tfrecord*")) else "ArrayRecord"
        raise UserError(
            f"Cannot read the {shards} set in {folder} ({_first_line(error)}). "
            "If its disk is sound, move it away and give tfds:NAME to prepare it again."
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
