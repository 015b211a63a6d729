"""Whatever is done to a file, every reader gives a result or one line for the user."""

import shutil
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from alexnet_jax.data.images import read_image
from tests.damage import EDITS, damaged, result_or_one_line, seeded
from tests.data import miniatures as mini


@seeded
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"]), EDITS)
def test_pictures(kind, edits):
    image = result_or_one_line(lambda: read_image(damaged(mini.picture("red", kind=kind), edits)))
    assert image is None or image.mode == "RGB"


@seeded
@given(st.sampled_from(["pack.json", "train.index", "train.names", "train.records", "val.records"]), EDITS)
def test_a_pack_never_gives_anything_wrong(tmp_path, name, edits):
    def contents(pack):
        dataset = mini.load(pack)
        splits = [(mini.views(s), s.labels, mini.names(s)) for s in dataset.splits.values()]
        return dataset.classes, dataset.mean, splits

    good = Path(__file__).parent / "fixtures/pack"
    shutil.copytree(good, tmp_path, dirs_exist_ok=True)
    mini.write(tmp_path, {name: damaged((good / name).read_bytes(), edits)})
    if found := result_or_one_line(lambda: contents(tmp_path)):
        np.testing.assert_equal(found, contents(good))
