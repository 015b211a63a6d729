import itertools
import re
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from jax import P

from alexnet_jax.data.crops import Crop
from alexnet_jax.data.order import Order
from alexnet_jax.data.pack import Split
from alexnet_jax.feed.place import resident_bytes
from tests.feed.pictures import compiled_cut, coordinates, feed_of, on, raw_split, take

RANDOM = Crop("random", 8, 12)


@pytest.fixture(scope="module")
def unbroken(split):
    return take(feed_of(split), RANDOM, range(40))


def test_random_crops_are_windows_of_the_right_images_and_reach_every_place(unbroken):
    images, labels = unbroken["image"], unbroken["label"]
    np.testing.assert_array_equal(labels, Order(803, 48, seed=1, stripes=8).examples(range(40))[0])
    np.testing.assert_array_equal(images[..., 0, 0, 0], labels % 256)
    assert (images - images[..., :1, :1, :] == coordinates(0, 8, 8)).all()
    assert set(map(tuple, images[labels % 4 == 3][:, 0, 0, 1:])) == set(itertools.product(range(5), range(8)))
    assert (images.dtype, labels.dtype) == (np.uint8, np.int32)


@pytest.mark.parametrize(
    ("place", "workers", "mesh"),
    [
        ("host", 3, (6,)),
        ("host", None, (4, 2, P("data"))),
        ("device", 0, (1, 1, P())),
        ("device", None, (6,)),
        ("device", 1, (4, 2)),
        ("device", 0, (4, 2, P("data"))),
    ],
)
def test_a_resume_sees_the_same_batches_anywhere(split, unbroken, several_of_everything, place, workers, mesh):
    resumed = take(feed_of(split, on(*mesh), place=place, workers=workers), RANDOM, range(11, 40))
    for key in ("image", "label"):
        np.testing.assert_array_equal(resumed[key], unbroken[key][11:])


@pytest.mark.parametrize(
    "crop", [Crop("resized", 32, 24), Crop("resized", 6, 24), Crop("random", 20, 24), Crop("center", 9, 10)], ids=str
)
def test_a_device_scales_within_a_grey_level_of_opencv(tmp_path, crop):
    """Noise shows any wrong tap. These crops enlarge, shrink, and average areas with few taps and with many."""
    rng, shapes = np.random.default_rng(0), [(24, 24), (24, 37), (96, 24), (5, 7), (1, 1), (20, 31)]
    split = raw_split(tmp_path, [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes], 24)
    host, device = (take(feed_of(split, on(2), batch=12, place=p), crop, range(8)) for p in ("host", "device"))
    assert abs(host["image"].astype(int) - device["image"]).max() <= 1


def test_each_of_eight_devices_holds_an_eighth_and_no_image_moves(split):
    with closing(feed_of(split, on(8), place="device")) as feed:
        feed.load(lambda: None)
        pages = next(feed.batches(RANDOM, 0)).result()["pages"]
        programs = [compiled_cut(feed, crop) for crop in (RANDOM, Crop("resized", 8, 12))]
    eighth = sum(split.stored(i).size for i in range(len(split))) / 8
    assert [shard.data.nbytes for shard in pages.addressable_shards] == [pytest.approx(eighth, rel=0.05)] * 8
    assert resident_bytes(split, on(8), stripes=8) == pytest.approx(eighth, rel=0.05)
    for program in programs:
        assert not re.search("all-gather|all-reduce|all-to-all|collective-|reduce-scatter", program.as_text())
        assert program.output_shardings["image"].is_equivalent_to(on(8), 4)


def test_loading_can_be_stopped_and_happens_once(split, several_of_everything):
    def stop_at_the_third_call():
        if next(calls) == 2:
            raise KeyboardInterrupt

    calls, feed = itertools.count(), feed_of(split, on(2), place="device")
    with pytest.raises(KeyboardInterrupt):
        feed.load(stop_at_the_third_call)
    feed.load(lambda: None)
    feed.load(lambda: pytest.fail("loaded again"))


def test_memory_that_was_handed_over_is_never_written_again(split, unbroken):
    with closing(feed_of(split)) as feed:
        batches = feed.batches(RANDOM, 0)
        view = np.asarray(next(batches).result()["image"])[3:5]
        kept = [future.result()["image"] for future in itertools.islice(batches, 39)]  # more than there are buffers
        for future in itertools.islice(batches, 20):
            future.result()
    np.testing.assert_array_equal(view, unbroken["image"][0, 3:5])
    np.testing.assert_array_equal(kept, unbroken["image"][1:])


@pytest.mark.slow
def test_a_store_of_more_than_four_gibibytes_crops_rightly(tmp_path):
    """Seven records stand for 1,500 images of 3 MB, so a crop from a wrong place shows."""
    images = np.random.default_rng(0).integers(0, 256, (7, 1000, 1000, 3), np.uint8)
    seven = raw_split(tmp_path, images, 1000)
    rows = seven.rows[np.arange(1500) % 7]
    split = Split(seven.path, rows, np.arange(1500, dtype=np.int32), 1000, b"", [])
    with closing(feed_of(split, batch=500, place="device")) as feed:
        feed.load(lambda: None)
        for crop in (Crop("random", 8, 1000), Crop("random", 8, 900)):
            expected = take(feed_of(split, batch=500), crop, range(1))
            inputs = next(feed.batches(crop, 0)).result()
            batch = compiled_cut(feed, crop)(inputs, np.int32(0))
            assert inputs["pages"].nbytes > 2**32 and int(expected["label"].max()) * images[0].size > 2**32
            np.testing.assert_allclose(np.int32(batch["image"]), expected["image"][0], atol=crop.resize != 1000)


MEMBER = """
import sys, jax, numpy as np
from pathlib import Path
from jax.experimental.multihost_utils import process_allgather
from alexnet_jax.data import pages
from alexnet_jax.data.crops import Crop
from alexnet_jax.data.pack import Split
from alexnet_jax.feed.place import choose_place
from alexnet_jax.feed.views import Views
from alexnet_jax.parallel.cluster import join_local
from tests.feed.pictures import compiled_cut, feed_of, on

port, index, records, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4])
jax.config.update("jax_num_cpu_devices", 3)
join_local(port, index, 2, use_gpus=False)
rows, crop, pages.PAGE_BYTES = np.load(folder / "rows.npy"), Crop("random", 8, 12), 25_000
split, seen = Split(records, rows, rows["label"].copy(), 12, b"", []), {}
assert choose_place("auto", split, on(6), stripes=8, reserved_bytes=index * 10**15) == "host"
for place, sharding in (("host", on(6)), ("device", on(3, 2, jax.P("data")))):
    feed = feed_of(split, sharding, place=place)
    feed.load(lambda: process_allgather(np.int32(0)))  # hangs unless both call it equally often
    batches = feed.batches(crop, 30)  # kept, since its reader ends with it
    batch = compiled_cut(feed, crop)(next(batches).result(), np.int32(30))
    seen[place] = process_allgather(batch["image"], tiled=True)
    feed.close()
views = Views(split, on(6), batch=798, place="host", workers=0)  # the second process ends with padding alone
seen["labels"] = np.concatenate([process_allgather(labels, tiled=True) for _, labels in views])
np.savez(folder / f"{index}.npz", **seen)
"""


@pytest.mark.slow
def test_two_processes_see_the_batches_of_one(split, unbroken, tmp_path):
    np.save(tmp_path / "rows.npy", split.rows)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    commands = [[sys.executable, "-c", MEMBER, port, index, split.path, tmp_path] for index in "01"]
    members = [subprocess.Popen(command, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [member.wait(100) for member in members] == [0, 0]
    finally:
        for member in members:
            member.kill()
    for seen in (np.load(tmp_path / f"{index}.npz") for index in "01"):
        np.testing.assert_array_equal([seen["host"], seen["device"]], [unbroken["image"][30]] * 2)
        assert seen["labels"].tolist() == [*range(803)] + [-1] * 793
