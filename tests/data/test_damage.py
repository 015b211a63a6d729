"""Whatever is done to a file, every reader gives a result or one line for the user."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alexnet_jax.data.images import read_image
from alexnet_jax.data.sources.listing import File
from alexnet_jax.data.sources.locate import locate
from alexnet_jax.data.sources.tables import from_tables
from tests.damage import EDITS, damaged, result_or_one_line, seeded
from tests.data import miniatures as mini


@seeded
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"]), EDITS)
def test_pictures(kind, edits):
    image = result_or_one_line(lambda: read_image(damaged(mini.picture("red", kind=kind), edits)))
    assert image is None or image.mode == "RGB"


SOURCES = {
    "a.zip": lambda: {"a.zip": mini.zipped(mini.classes(1))},
    "a.tar": lambda: {"a.tar": mini.tarred(mini.classes(1))},
    "a.tgz": lambda: {"a.tgz": mini.tarred(mini.classes(1), "w:gz")},
    "a.csv": lambda: mini.classes(1, "x") | {"a.csv": b'file,label,set\nxred/0,"a",train\nxblue/0.png,b,val\n'},
    "data_batch_1": lambda: {"data_batch_1": mini.python2_batch(mini.noise(32, 32), [1])},
    "data_batch_1.bin": lambda: {"data_batch_1.bin": bytes(3073)},
    "LOC_val_solution.csv": mini.imagenet_kaggle,
    "ILSVRC2012_img_train.tar": mini.imagenet_archives,
    "ILSVRC2012_devkit_t12.tar.gz": mini.imagenet_archives,
}


@pytest.mark.parametrize("name", SOURCES)
def test_sources(tmp_path, name):
    files = SOURCES[name]()
    mini.write(tmp_path, files)

    def read():
        return [e.file.read() for split in locate(str(tmp_path)).list().splits.values() for e in split]

    @seeded
    @given(EDITS)
    def check(edits):
        mini.write(tmp_path, {name: damaged(files[name], edits)})
        result_or_one_line(read)

    assert read()
    check()


@seeded
@given(st.sampled_from(["pack.json", "train.index", "train.names", "train.records", "val.records"]), EDITS)
def test_a_pack_never_gives_anything_wrong(tmp_path, name, edits):
    def contents(pack):
        dataset = mini.load(pack)
        splits = [(s.views(range(len(s))), s.labels, mini.names(s)) for s in dataset.splits.values()]
        return dataset.classes, dataset.mean, splits

    good = Path(__file__).parent / "fixtures/pack"
    shutil.copytree(good, tmp_path, dirs_exist_ok=True)
    mini.write(tmp_path, {name: damaged((good / name).read_bytes(), edits)})
    if found := result_or_one_line(lambda: contents(tmp_path)):
        np.testing.assert_equal(found, contents(good))


@seeded
@given(
    st.lists(st.text('ab,;"|é猫', min_size=1), min_size=2, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_labels_survive_a_csv_writer(labels, separator, encoding):
    rows, text = [(f"{i}.jpg", label) for i, label in enumerate(labels)], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("file", "label"), *rows])
    files = [File("a.csv", lambda: text.getvalue().encode(encoding), picture=False)]
    listing = from_tables(files + [File(name, bytes) for name, _ in rows], headed=False).splits
    assert [(example.file.name, example.label) for example in listing["train"]] == rows
