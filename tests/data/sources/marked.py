"""Pictures whose number gives their class and split away, so that any reading of them can be checked."""

import io
import json
from functools import cache

import pyarrow as pa
from pyarrow import parquet

from alexnet_jax.config import Input
from alexnet_jax.data.sources.locate import locate
from tests.data.miniatures import COLOURS, picture, write

NAMES = list(COLOURS)
TRAIN, VAL, TEST, UNUSED = range(18), range(102, 108), range(201, 210), range(300, 306)
_numbers: dict[bytes, int] = {}


@cache
def marked(number: int) -> bytes:
    """Of class `number` mod 3. The hundreds are the split: train, val, test, and then those never to be used."""
    _numbers[content := picture(NAMES[number % 3], number)] = number
    return content


def fields(number: int, names=NAMES) -> dict:
    split = ["train", "val", "test", "none"][number // 100]
    hot = ",".join(str(int(number % 3 == k)) for k in range(3))
    return {"i": number, "n": number % 100, "c": names[number % 3], "k": number % 3, "split": split, "hot": hot} | {
        "held": number >= 100,
        "half": number // 3 % 2,
    }


def pictures(pattern: str, *ranges, names=NAMES) -> dict[str, bytes]:
    """`pattern` has {i} for the number, {n} for it within its split, {c} and {k} for the class, and {split}."""
    return {pattern.format(**fields(i, names)): marked(i) for numbers in ranges for i in numbers}


def table(name: str, head: str, pattern: str, *ranges, names=NAMES) -> dict[str, bytes]:
    rows = [pattern.format(**fields(i, names)) for numbers in ranges for i in numbers]
    return {name: "\n".join([head] * bool(head) + rows).encode() + b"\n"}


def shard(numbers, names=NAMES, row_group_size=5, **columns) -> bytes:
    """A Parquet file as Hugging Face's `datasets` writes it."""
    images = [{"bytes": marked(i), "path": f"{i}.png"} for i in numbers]
    data = pa.table({"image": images, "label": [i % 3 for i in numbers]} | columns)
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else {}
    parquet.write_table(data.replace_schema_metadata(metadata), file := io.BytesIO(), row_group_size=row_group_size)
    return file.getvalue()


def read(folder, files, data="", **flags):
    return locate(str(write(folder, files) / data), Input(**flags)).list()


def assert_right(reading, *ranges, names=NAMES):
    """Exactly these pictures were read, each once, and each with its own class and split."""
    got = [(_numbers[e.file.read()], e.label, split) for split, examples in reading.splits.items() for e in examples]
    expected = [(i, names[i % 3], fields(i)["split"]) for numbers in ranges for i in numbers]
    assert sorted(got) == sorted(expected)
