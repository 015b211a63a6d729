from contextlib import closing

import numpy as np
import pytest

from alexnet_jax.feed.views import Views
from tests.feed.pictures import coordinates, on, raw_split


@pytest.mark.parametrize(("batch", "place", "workers"), [(8, "host", 0), (4, "device", None), (128, "host", None)])
def test_every_pass_has_every_image_once_and_in_order(tmp_path, several_of_everything, batch, place, workers):
    split = raw_split(tmp_path, [coordinates(i) for i in range(103)], 12)
    with closing(Views(split, on(4), batch=batch, place=place, workers=workers)) as views:
        next(iter(views))  # a pass that is broken off
        for _ in range(2):
            batches = list(views)
            images, labels = map(np.concatenate, zip(*batches, strict=True))
            assert {(len(images), images.sharding) for images, _ in batches} == {(batch, on(4))}
            assert labels.tolist() == [*range(103)] + [-1] * (-103 % batch)
            np.testing.assert_array_equal(images[:103], [coordinates(i)[:, 4:16] for i in range(103)])
            assert not images[103:].any()
            if place == "device":
                split.path.write_bytes(b"")  # the second pass must not read
