"""Damaged sources get one line. A failing disk, or a lack of memory, is never called damage."""

import errno
import gzip
import zipfile
from pathlib import Path

import pytest
from hypothesis import given

from alexnet_jax.errors import UserError
from tests.damage import EDITS, damaged, result_or_one_line, seeded
from tests.data import miniatures as mini
from tests.data.sources.marked import TRAIN, assert_right, pictures, read, shard, table

FLAT = pictures("{i}.png", TRAIN[:3])
SOURCES = {
    "a.zip": lambda: {"a.zip": mini.zipped(mini.classes(1))},
    "a.tar": lambda: {"a.tar": mini.tarred(mini.classes(1))},
    "a.tgz": lambda: {"a.tgz": mini.tarred(mini.classes(1), "w:gz")},
    "a.parquet": lambda: {"a.parquet": shard(TRAIN[:3])},
    "a.csv": lambda: mini.classes(1, "x") | {"a.csv": b'file,label,set\nxred/0,"a",train\nxblue/0.png,b,val\n'},
    "a.jsonl": lambda: FLAT | table("a.jsonl", "", '{{"file": "{i}.png", "label": [{k}]}}', TRAIN[:3]),
    "a.txt": lambda: FLAT | table("a.txt", "", "{i}.png {c}", TRAIN[:3]),
    "data_batch_1": lambda: {"data_batch_1": mini.python2_batch(mini.noise(32, 32), [1])},
    "data_batch_1.bin": lambda: {"data_batch_1.bin": bytes(3073)},
    "LOC_val_solution.csv": mini.imagenet_kaggle,
    "ILSVRC2012_img_train.tar": mini.imagenet_archives,
    "ILSVRC2012_devkit_t12.tar.gz": mini.imagenet_archives,
}


def contents(reading):
    return [example.file.read() for split in reading.splits.values() for example in split]


@pytest.mark.parametrize("name", SOURCES)
def test_damage_gets_one_line(tmp_path, name):
    files = SOURCES[name]()

    @seeded
    @given(EDITS)
    def check(edits):
        result_or_one_line(lambda: contents(read(tmp_path, {name: damaged(files[name], edits)})))

    assert contents(read(tmp_path, files))
    check()


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz", "a.parquet"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_failing_disk_is_not_damage(tmp_path, monkeypatch, name, listed):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    padding = {"padding.bin": mini.noise(300, 300).tobytes()}  # so that no buffer holds the pictures
    archive = {"zip": mini.zipped, "tar": mini.tarred, "tgz": lambda f: gzip.compress(mini.tarred(f))}.get(name[2:])
    mini.write(tmp_path, {name: archive(mini.classes(1) | padding) if archive else shard(TRAIN)})
    reading = listed and read(tmp_path, {})
    monkeypatch.setattr(Path, "open", fail)
    with pytest.raises(UserError, match=f"Cannot read {name}: Input/output error. Check its disk"):
        contents(reading or read(tmp_path, {}))


def test_a_lack_of_memory_is_not_damage(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    reading = read(tmp_path, SOURCES["a.zip"]())
    monkeypatch.setattr(zipfile.ZipExtFile, "read", fail)
    with pytest.raises(MemoryError):
        contents(reading)


def locally_encoded(pattern, names, encoding) -> bytes:
    """A zip as Windows makes it: with names in the machine's own encoding, and nothing to say which."""
    encoded = [name.encode(encoding) for name in names]
    stand_ins = [letter * len(name) for letter, name in zip("QXZ", encoded, strict=True)]
    archive = mini.zipped({f"-{name}": file for name, file in pictures(pattern, TRAIN, names=stand_ins).items()})
    for stand_in, name in zip(stand_ins, encoded, strict=True):
        archive = archive.replace(b"-" + stand_in.encode(), b"-" + name)
    return archive


@pytest.mark.parametrize(
    ("names", "encoding"), [("猫 狗 熊猫", "gbk"), ("猫 犬 パンダ", "cp932"), ("кот пёс панда", "cp866")]
)
def test_a_zip_with_names_in_a_local_encoding(tmp_path, names, encoding):
    files = {"a.zip": locally_encoded("{c}/{i}.png", names.split(), encoding)}
    with pytest.raises(UserError, match=f"not UTF-8.*--metadata-encoding.*{encoding}"):
        read(tmp_path, files)
    zipfile.main(["--metadata-encoding", encoding, "-e", str(tmp_path / "a.zip"), str(tmp_path / "unpacked")])
    assert_right(read(tmp_path, {}, "unpacked"), TRAIN, names=[f"-{name}" for name in names.split()])


def test_a_zip_in_the_formats_own_encoding(tmp_path):
    files = {"a.zip": locally_encoded("{c}/{i}.png", ["café", "Müsli", "thé"], "cp437")}
    assert_right(read(tmp_path, files), TRAIN, names=["-café", "-Müsli", "-thé"])
