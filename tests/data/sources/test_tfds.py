"""Miniature sets, prepared by TFDS itself without TensorFlow and without a network."""

import importlib.util
import io
import json
import shlex
import socket
import struct

import pytest
from hypothesis import given

from alexnet_jax.config import Input
from alexnet_jax.data.sources import tfds as source
from alexnet_jax.errors import UserError
from tests.damage import EDITS, damaged, result_or_one_line, seeded
from tests.data.miniatures import COLOURS, WNIDS, assert_labels_match_pixels, counts, load, picture


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: pytest.fail(f"looked up {address}"))
    return source._tfds()


def define(tfds, set_name, names=tuple(COLOURS), needs=None):
    """Register a builder whose classes are not in sorted order, and whose test labels are secret."""

    class Builder(tfds.core.GeneratorBasedBuilder):
        name = set_name
        VERSION = tfds.core.Version("5.1.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=names)}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            if needs:
                __import__(needs)
            return {name: self._generate_examples(name) for name in ("train", "validation", "test")}

        def _generate_examples(self, split):
            for i in range(6 if split == "train" else 3):
                image = io.BytesIO(picture(list(COLOURS)[i % 3], i + 10 * len(split), "JPEG"))
                yield i, {"image": image, "label": -1 if split == "test" else i % 3}

    return Builder


def test_a_set_is_prepared_on_first_use(tfds, tmp_path, capfd):
    define(tfds, "colours")
    dataset = load("tfds:colours")
    assert (dataset.classes, counts(dataset)) == (("blue", "green", "red"), {"train": 6, "val": 3})
    assert_labels_match_pixels(dataset)
    assert capfd.readouterr().out == ""
    assert load("tfds:colours").path == dataset.path
    assert load(tmp_path / "colours/5.1.0").fingerprint == dataset.fingerprint
    with pytest.raises(UserError, match=r"no such feature as kind\. Choose from label"):
        load("tfds:colours", label_column="kind")


def test_imagenet2012(tfds, tmp_path):
    with pytest.raises(UserError, match=r"needs TensorFlow.*alexnet prepare"):
        load("tfds:imagenet2012")
    with tfds.core.registered.skip_registration():
        builder = define(tfds, "imagenet2012", list(WNIDS.values()))
    builder(data_dir=tmp_path, file_format="array_record").download_and_prepare()
    dataset = load("tfds:imagenet2012")
    assert dataset.classes == tuple(sorted(WNIDS.values()))
    assert_labels_match_pixels(dataset, WNIDS)


def test_tfrecords_are_read_and_left_untouched(tfds, tmp_path):
    from array_record.python.array_record_module import ArrayRecordReader

    define(tfds, "old_colours")
    expected = load("tfds:old_colours").fingerprint
    folder = tmp_path / "old_colours/5.1.0"
    for shard in folder.glob("*.array_record-*"):
        records = ArrayRecordReader(str(shard)).read_all()
        framed = b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(framed)
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert load("tfds:old_colours").fingerprint == expected
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    shard = next(folder.glob("*train.tfrecord*"))

    @seeded
    @given(EDITS)
    def damage_gets_one_line(edits):
        shard.write_bytes(damaged(before[shard], edits))
        result_or_one_line(
            lambda: [example.file.read() for example in source.prepared_set(folder, Input()).splits["train"]]
        )

    damage_gets_one_line()
    shard.write_bytes(b"\xff" * 40)
    with pytest.raises(UserError, match=r"TFRecord set.*give tfds:NAME to prepare it again"):
        load("tfds:old_colours")


def test_a_builder_that_needs_a_package_names_the_command(tfds):
    define(tfds, "needy", needs="absent_framework")
    with pytest.raises(UserError, match="pip install absent_framework`"):
        load("tfds:needy")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow"), reason="TensorFlow is installed")
@pytest.mark.parametrize("name", ["cifar10", "imagenette", "caltech101"])
def test_the_need_for_tensorflow_is_said_before_any_download(tfds, tmp_path, name):
    with pytest.raises(UserError, match="needs TensorFlow") as refusal:
        load(f"tfds:{name}")
    script = shlex.split(str(refusal.value).split("`")[1])[-1]
    assert script.endswith(f'tfds.builder("{name}", data_dir="{tmp_path}").download_and_prepare()')
    assert not list(tmp_path.iterdir())


def test_an_unknown_name(tfds):
    with pytest.raises(UserError, match="no set named colors_unheard_of"):
        load("tfds:colors_unheard_of")
