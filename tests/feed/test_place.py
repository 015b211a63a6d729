from dataclasses import replace

import jax
import numpy as np
import pytest
from jax import P

from alexnet_jax.data.crops import Crop
from alexnet_jax.errors import UserError
from alexnet_jax.feed import place
from alexnet_jax.feed.place import choose_place, choose_views_place
from tests.feed.pictures import on


@pytest.fixture(scope="module")
def imagenet(split):
    """335 GB, once decoded."""
    row = split.rows[:1].copy()
    row["height"], row["width"] = 256, 341
    return replace(split, rows=np.broadcast_to(row, 1_281_167), resize=256)


@pytest.fixture
def gpus_of_80_gb(monkeypatch):
    monkeypatch.setattr(place, "_on_cpu", lambda _: False)
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"bytes_limit": 64e9, "bytes_in_use": 1e9})


@pytest.mark.parametrize(
    ("wish", "mesh", "stripes", "reserved", "expected"),
    [
        ("auto", (8,), 1024, 10e9, "device"),
        ("host", (8,), 1024, 10e9, "host"),
        ("auto", (8,), 1024, 20e9, "host"),
        ("auto", (8,), 1, 0, "host"),
        ("auto", (4, 2, P("data")), 1024, 0, "host"),
    ],
)
def test_images_stay_where_there_is_room_beside_the_step(
    imagenet, gpus_of_80_gb, wish, mesh, stripes, reserved, expected
):
    assert choose_place(wish, imagenet, on(*mesh), stripes=stripes, reserved_bytes=reserved) == expected


def test_views_give_way_but_training_images_that_were_asked_for_are_refused(imagenet, gpus_of_80_gb):
    places = [choose_views_place("device", imagenet, on(devices), reserved_bytes=0) for devices in (8, 1)]
    assert places == ["device", "host"]
    with pytest.raises(UserError, match=r"need 342\.2 GB on each device, and 59\.8 GB is free.*--input\.place host"):
        choose_place("device", imagenet, on(), stripes=1024, reserved_bytes=0)


def test_a_cpu_keeps_only_a_small_set_that_needs_no_scaling(split, imagenet):
    def chosen(split, *crops, wish="auto"):
        return choose_place(wish, split, on(), stripes=1, reserved_bytes=0, crops=crops)

    assert chosen(split, Crop("center", 11, 12)) == chosen(split, Crop("resized", 8, 12), wish="device") == "device"
    assert chosen(split, Crop("random", 8, 12), Crop("random", 8, 10)) == chosen(imagenet) == "host"
