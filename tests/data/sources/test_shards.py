"""Hugging Face's Parquet files, and WebDataset."""

import io
import json
import os

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from alexnet_jax.data.names import imagenet_classes
from alexnet_jax.errors import UserError
from tests.data.miniatures import assert_labels_match_pixels, counts, load, tarred, write
from tests.data.sources.marked import NAMES, TEST, TRAIN, UNUSED, VAL, assert_right, marked, pictures, read, shard

DIGITS = ["0", "1", "2"]
REPOSITORY = {
    "data/train-00000-of-00002.parquet": shard(TRAIN[:11]),
    "data/train-00001-of-00002.parquet": shard(TRAIN[11:]),
    "data/validation-00000-of-00001.parquet": shard(VAL),
    "data/test-00000-of-00001.parquet": shard(UNUSED, label=[-1] * 6),
    "data/extra-00000-of-00001.parquet": shard(UNUSED),
    "README.md": b"---\n",
    "preview.png": marked(300),
}


def written(table, **options) -> bytes:
    parquet.write_table(pa.table(table), file := io.BytesIO(), **options)
    return file.getvalue()


def samples(numbers, mode="w", key="{i:04d}", **fields) -> bytes:
    """A WebDataset shard. Each field is a function of the picture's number."""
    fields = {"png": marked} | (fields or {"cls": lambda i: b"%d" % (i % 3)})
    return tarred({f"{key.format(i=i)}.{suffix}": f(i) for i in numbers for suffix, f in fields.items()}, mode)


def test_a_repository_of_parquet_files(tmp_path):
    reading = read(tmp_path, REPOSITORY)
    assert_right(reading, TRAIN, VAL)
    assert all(part in " ".join(reading.left_out) for part in ("preview.png", "extra-0", "6 pictures with no label"))
    backwards = reading.splits["train"][::-1]
    assert [example.file.read() for example in backwards] == [marked(i) for i in reversed(TRAIN)]
    dataset = load(tmp_path)
    assert counts(dataset) == {"train": 18, "val": 6}
    assert_labels_match_pixels(dataset)
    assert_right(read(tmp_path, {}, "data/validation-00000-of-00001.parquet"), VAL)


def test_missing_shards_are_said_and_rival_sets_refused(tmp_path):
    files = {name: file for name, file in REPOSITORY.items() if "00001-of" not in name}
    assert "Only 1 of the 2 shards data/train-*" in " ".join(read(tmp_path / "a", files).left_out)
    with pytest.raises(UserError, match=r"several sets.*large/"):
        read(tmp_path / "b", {f"{size}/train-00000-of-00001.parquet": shard(TRAIN) for size in ("small", "large")})


def test_columns_of_a_parquet_file(tmp_path):
    numbers = [*TRAIN, *TEST]
    columns = {"photo": list(map(marked, numbers)), "mask": [marked(300)] * 27, "embedding": [b"\0\1"] * 27}
    columns |= {"fine_label": [NAMES[i % 3] for i in numbers], "coarse_label": [i % 2 for i in numbers]}
    write(tmp_path, {"a.parquet": written(columns | {"is_test": [i in TEST for i in numbers]})})
    with pytest.raises(UserError, match=r"photo, mask\. Choose with --input\.file-column"):
        read(tmp_path, {})
    with pytest.raises(UserError, match=r"fine_label .* coarse_label .*--input\.label-column"):
        read(tmp_path, {}, file_column="photo")
    assert_right(read(tmp_path, {}, file_column="photo", label_column="fine_label"), TRAIN, TEST)
    for flag in ({"class_depth": 1}, {"split_column": "fold"}):
        with pytest.raises(UserError, match=min(flag).replace("_", "-")):
            read(tmp_path, {}, file_column="photo", label_column="fine_label", **flag)


def test_a_parquet_file_may_be_a_table_about_pictures(tmp_path):
    table = written({"file_name": [f"{i}.png" for i in TRAIN], "label": [NAMES[i % 3] for i in TRAIN]})
    assert_right(read(tmp_path, pictures("train/{i}.png", TRAIN) | {"train/metadata.parquet": table}), TRAIN)


def test_a_large_row_group_is_read_a_little_at_a_time(tmp_path):
    rng, count = np.random.default_rng(0), 1024
    images = [marked(i % 3) + rng.bytes(2**15) for i in range(count)]
    content = written({"image": images, "label": [i % 3 for i in range(count)]}, write_batch_size=16)
    before, most = pa.total_allocated_bytes(), 0
    for example, image in zip(read(tmp_path, {"a.parquet": content}).splits["train"], images, strict=True):
        assert example.file.read() == image
        most = max(most, pa.total_allocated_bytes() - before)
    assert 0 < most < len(content) / 3


def test_imagenet_in_shards_has_its_wnids(tmp_path):
    wnids, names = imagenet_classes(), ["tench, Tinca tinca", *["crane"] * 998, "toilet tissue, toilet paper"]
    assert_right(read(tmp_path / "a", {"train-0.parquet": shard(TRAIN, names)}), TRAIN, names=wnids)
    train = {f"{wnids[i % 3]}_{i}.{s}": c for i in TRAIN for s, c in [("cls", b"%d" % (i % 3)), ("jpg", marked(i))]}
    files = {"in1k-train-0000.tar": tarred(train), "in1k-validation-00.tar": samples(VAL, key="ILSVRC2012_val_{i:08d}")}
    assert_right(read(tmp_path / "b", files), TRAIN, VAL, names=wnids)


def as_json(i):
    return json.dumps({"label": NAMES[i % 3], "width": 8, "split": "test" if i in TEST else "train"}).encode()


WEB_DATASETS = {
    "splits by name": (
        {"set-train-0.tar": samples(TRAIN[:9]), "set-train-1.tar": samples(TRAIN[9:]), "set-val-0.tar": samples(VAL)},
        (TRAIN, VAL),
        DIGITS,
    ),
    "splits by folder": (
        {"train/0.tar.gz": samples(TRAIN, "w:gz"), "test/0.tar": samples(TEST)},
        (TRAIN, TEST),
        DIGITS,
    ),
    "splits by key": (
        {"0.tar": samples(TRAIN, key="train/{i}"), "1.tar": samples(VAL, key="val/{i}")},
        (TRAIN, VAL),
        DIGITS,
    ),
    "no splits": ({"shard-0.tar": samples(TRAIN[:9]), "shard-1.tar": samples(TRAIN[9:])}, (TRAIN,), DIGITS),
    "one shard of JSON": ({"all.tar": samples([*TRAIN, *TEST], json=as_json)}, (TRAIN, TEST), NAMES),
    "labels as text": (
        {f"{k}.tar": samples(TRAIN[k::2], txt=lambda i: NAMES[i % 3].encode()) for k in range(2)},
        (TRAIN,),
        NAMES,
    ),
    "unpacked": (
        pictures("{split}/{i}.png", TRAIN, VAL)
        | {f"{'val' if i in VAL else 'train'}/{i}.cls": b"%d\n" % (i % 3) for i in [*TRAIN, *VAL]},
        (TRAIN, VAL),
        DIGITS,
    ),
    "class folders in a tar for each split, with notes": (
        {
            f"{split}-0.tar": tarred(files | {name[:-3] + "json": b'{"camera": "A"}' for name in files})
            for split, numbers in (("train", TRAIN), ("val", VAL))
            for files in [pictures("{c}/{i}.png", numbers)]
        },
        (TRAIN, VAL),
        NAMES,
    ),
}


@pytest.mark.parametrize("name", WEB_DATASETS)
def test_web_dataset(tmp_path, name):
    files, ranges, names = WEB_DATASETS[name]
    assert_right(read(tmp_path, files), *ranges, names=names)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"txt": lambda i: b"photo %d" % i}, "holds the labels, if any"), ({"jpg": marked}, "several archives")],
)
def test_shards_without_labels_are_not_classes(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, {f"{k}.tar": samples(TRAIN[k::2], **fields) for k in range(2)})


def test_shards_hold_no_file_open(tmp_path):
    write(tmp_path, {f"train-{i}.tar.gz": samples([i], "w:gz") for i in TRAIN})
    reading = read(tmp_path, {})
    assert_right(reading, TRAIN, names=DIGITS)
    assert not [file for file in psutil.Process(os.getpid()).open_files() if str(tmp_path) in file.path]
