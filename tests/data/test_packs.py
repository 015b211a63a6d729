"""Splits, exactness, reuse, and what happens to a pack when things go wrong."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from alexnet_jax.data import encoding, packing
from alexnet_jax.data.dataset import open_evaluation
from alexnet_jax.data.images import evaluation_view, read_image
from alexnet_jax.data.pack import ROW
from alexnet_jax.errors import UserError
from tests import tiny
from tests.data import miniatures as mini
from tests.data.miniatures import assert_labels_match_pixels, classes, counts, encoded, load, names, noise, write


@pytest.mark.parametrize(
    ("extra", "fields", "expected"),
    [
        ("", {}, {"train": 54, "val": 6}),
        ("", {"val_fraction": 0.0}, {"train": 60}),
        ("", {"val_fraction": 0.99}, {"train": 3, "val": 57}),
        ("", {"val_fraction": 0.25, "test_fraction": 0.5}, {"train": 15, "val": 15, "test": 30}),
        ("", {"train_per_class": 4}, {"train": 12, "test": 48}),
        ("", {"train_per_class": 4, "val_fraction": 0.1}, {"train": 12, "val": 6, "test": 42}),
        ("test/", {}, {"train": 60, "test": 3}),
        ("test/", {"val_fraction": 0.1}, {"train": 54, "val": 6, "test": 3}),
        ("test/", {"train_per_class": 4}, {"train": 12, "test": 3}),
        ("val/", {"val_fraction": 0.5}, {"train": 60, "val": 3}),
    ],
)
def test_splits_are_stratified_and_disjoint(tmp_path, extra, fields, expected):
    dataset = load(write(tmp_path, classes(20, "train/") | (classes(1, extra) if extra else {})), **fields)
    assert counts(dataset) == expected
    assert len({name for split in dataset.splits.values() for name in names(split)}) == sum(expected.values())
    assert all(len(set(np.bincount(split.labels))) == 1 for split in dataset.splits.values())
    held_out = json.loads(json.dumps(dataset.record()))["held_out"]
    assert held_out == {name: names(dataset.splits[name]) for name in expected.keys() - {"train", extra[:-1]}}


def test_the_seed_chooses_the_split(tmp_path):
    one, two = (load(write(tmp_path, classes(20)), split_seed=seed) for seed in (0, 1))
    assert one.record()["held_out"] != two.record()["held_out"]
    assert one.fingerprint != two.fingerprint


SIZES = [(600, 800), (300, 201), (128, 128), (100, 120), (100, 700), (3, 900), (128, 129), (1, 1)]


def photos(folder):
    pictures = {f"{c}/{i}.jpg": noise(*size, i + 9 * ord(c)) for c in "ab" for i, size in enumerate(SIZES)}
    return write(folder, {name: encoded(pixels, "JPEG") for name, pixels in pictures.items()})


def test_scored_images_are_exactly_what_predict_sees(tmp_path):
    held_out = load(photos(tmp_path), resize=128, val_fraction=0.8, encoding="jpeg").splits["val"]
    everything = open_evaluation(str(tmp_path), resize=128)[1]
    assert (len(held_out), len(everything)) == (12, 16)
    for split in (held_out, everything):
        expected = [evaluation_view(read_image(tmp_path / name), 128) for name in names(split)]
        np.testing.assert_array_equal(mini.views(split), expected)


@pytest.mark.parametrize("encoding", ["auto", "jpeg", "raw"])
def test_training_images_keep_their_shape_and_are_not_enlarged(tmp_path, encoding):
    train = load(photos(tmp_path), resize=128, val_fraction=0.0, encoding=encoding).splits["train"]
    assert [train.stored(i).shape[:2] for i in (0, 1, 3, 7)] == [(128, 170), (191, 128), (100, 120), (1, 1)]
    assert train.rows["jpeg"][[0, 7]].tolist() == [encoding != "raw", encoding == "jpeg"]


def test_jpeg_records_stay_close_to_the_picture(tmp_path):
    smooth = encoded(Image.fromarray(noise(6, 8)).resize((400, 300), Image.Resampling.BICUBIC))
    write(tmp_path, {"a/1.png": smooth, "b/1.png": smooth})
    lossy, raw = (load(tmp_path, resize=256, encoding=e).splits["train"].stored(0) for e in ("jpeg", "raw"))
    assert 0 < np.abs(lossy.astype(int) - raw).mean() < 3


def test_colour_statistics_are_those_of_the_training_pixels(tmp_path):
    dataset = load(write(tmp_path, classes(4, "train/", ["red", "green"]) | classes(9, "val/", ["red"])))
    pixels = np.reshape([mini.pixels(c, i) for c in ("red", "green") for i in range(4)], (-1, 3)) / 255
    np.testing.assert_allclose([dataset.mean, dataset.std], [pixels.mean(0), pixels.std(0)])
    np.testing.assert_allclose(dataset.pca @ dataset.pca.T, np.cov(pixels.T, bias=True), atol=1e-6)
    values = np.linalg.svd(np.cov(pixels.T, bias=True), compute_uv=False)
    np.testing.assert_allclose(dataset.pca.T @ dataset.pca, np.diag(values), atol=1e-6)


def test_blank_images_have_a_deviation_to_divide_by(tmp_path):
    assert min(load(write(tmp_path, {f"{c}/1.png": encoded(Image.new("L", (8, 8))) for c in "ab"})).std) > 0


def test_a_pack_is_reused_until_a_picture_changes(tmp_path, decoded):
    first = load(write(tmp_path, {name: mini.picture(name[:-6], 0, "BMP") for name in classes(2)}))
    assert load(write(tmp_path, {"notes.txt": b"hello"})).path == first.path
    assert len(decoded) == 6
    status = (tmp_path / "red/0.png").stat()
    write(tmp_path, {"red/0.png": mini.picture("red", 1, "BMP")})
    os.utime(tmp_path / "red/0.png", ns=(status.st_atime_ns, status.st_mtime_ns))  # same size, same date
    assert load(tmp_path).fingerprint != first.fingerprint


def test_evaluation_packs_only_what_it_scores_and_reuses_what_training_packed(tmp_path, decoded):
    data = write(tmp_path, classes(3, "train/") | classes(2, "val/", ["red"]) | classes(1, "test/"))
    assert open_evaluation(str(data), resize=8)[0] == ("red",)
    assert len(decoded) == 2
    load(data)
    decoded.clear()
    present, test = open_evaluation(str(data), resize=8, split="test")
    assert ([present[label] for label in test.labels], decoded) == (["blue", "green", "red"], [])


def test_a_moved_pack_is_the_same_data_without_its_source(tmp_path):
    original = load(write(tmp_path / "data", classes(10)), split_seed=4)
    shutil.rmtree(tmp_path / "data")
    moved = shutil.move(original.path, tmp_path / "moved")
    dataset = load(moved)
    assert (dataset.fingerprint, dataset.record()) == (original.fingerprint, original.record())
    assert_labels_match_pixels(load(moved, resize=16))  # no image was reduced, so any size will do
    assert names(open_evaluation(str(moved), resize=8)[1]) == names(dataset.splits["val"])
    with pytest.raises(UserError, match=r"--input\.split-seed 4, not 5"):
        load(moved, split_seed=5)


def test_a_pack_refuses_what_it_cannot_give_exactly(tmp_path):
    pack = load(write(tmp_path, classes(2)), resize=4).path
    with pytest.raises(UserError, match="resized to 4 pixels, and 8 are needed"):
        load(pack)
    with pytest.raises(UserError, match=r"--input\.encoding auto, not jpeg"):
        load(pack, resize=4, encoding="jpeg")
    with pytest.raises(UserError, match=r"--input\.label-column needs the original data"):
        load(pack, resize=4, label_column="kind")
    with pytest.raises(UserError, match="only training copies"):
        open_evaluation(str(pack), resize=4)


def test_a_pack_of_format_1_still_opens():
    dataset = load(Path(__file__).parent / "fixtures/pack")
    assert (counts(dataset), dataset.fingerprint) == ({"train": 3, "val": 3}, "ad13f63ac2ea5bf6b39422703e2d054b")
    assert_labels_match_pixels(dataset)
    assert dataset.splits["train"].rows.dtype == ROW  # which is how the loader's workers read them


def test_a_newer_format_is_refused_by_name(tmp_path):
    pack = load(write(tmp_path, classes())).path
    (pack / "pack.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="has format 99"):
        load(pack)


@pytest.mark.parametrize("name", ["pack.json", "train.index", "train.names", "train.records"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_damaged_pack_is_refused_alone_and_rebuilt_from_its_source(tmp_path, name, damage):
    original = load(write(tmp_path, classes(5)))
    damage(original.path / name)
    with pytest.raises(UserError, match=f"damaged, in {name}"):
        load(original.path)
    assert load(tmp_path).fingerprint == original.fingerprint
    assert_labels_match_pixels(load(original.path))


def test_one_flipped_bit_is_noticed(tmp_path):
    train = load(write(tmp_path, classes())).splits["train"]
    content = bytearray(train.path.read_bytes())
    content[500] ^= 1
    train.path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        mini.views(train)


def test_a_build_that_filled_the_disk_continues(tmp_path, decoded, monkeypatch):
    data = write(tmp_path / "data", classes(50, "train/") | classes(1, "val/"))
    unbroken = load(data, pack_dir=tmp_path / "unbroken").path
    real = packing.encoded

    def fills_up(examples, encode):
        yield from real(examples[:100], encode)
        raise OSError(errno.ENOSPC, "No space left on device")

    for _ in range(3):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
            patch.setattr(packing, "encoded", fills_up)
            load(data, pack_dir=tmp_path / "broken")
    drafts = list(tmp_path.glob("broken/*/train.records"))
    assert len(drafts) == 2  # they do not pile up
    for records in drafts:
        os.truncate(records, records.stat().st_size - 1)  # as if killed in the middle of a write
    decoded.clear()
    resumed = load(data, pack_dir=tmp_path / "broken").path
    assert len(decoded) == 153 - 99 and list(resumed.parent.iterdir()) == [resumed]
    assert all(path.read_bytes() == (resumed / path.name).read_bytes() for path in unbroken.glob("*.*"))


def test_unreadable_files_are_named_counted_and_skipped(tmp_path):
    whole = encoded(noise(64, 64), "JPEG")
    write(tmp_path, classes(7) | {"red/cut.jpg": whole[: len(whole) // 2], "blue/empty.jpg": b""})
    dataset = load(tmp_path, val_fraction=0.0)
    assert (counts(dataset), dataset.splits["train"].skipped) == ({"train": 21}, ["blue/empty.jpg", "red/cut.jpg"])
    assert "2 unreadable in train: blue/empty.jpg is empty, red/cut.jpg is damaged" in dataset.summary()[-1]
    assert_labels_match_pixels(dataset)
    assert len(open_evaluation(str(tmp_path), resize=8)[1].skipped) == 2


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(("good", "bad", "stops"), [(2, 5, False), (2, 6, True), (200, 6, False), (200, 7, True)])
def test_too_many_unreadable_files_in_any_split_stop_the_run(tmp_path, split, good, bad, stops):
    files = classes(1, "train/") | classes(good, f"{split}/") | {f"{split}/red/bad{i}.jpg": b"" for i in range(bad)}
    data = write(tmp_path, {"data.tar": mini.tarred(files)}) / "data.tar"
    for attempt in (lambda: load(data).splits.values(), lambda: open_evaluation(str(data), resize=8)[1:]):
        if stops:
            with pytest.raises(UserError, match=rf"{bad} of \d+ \w* ?images cannot be read.*red/bad"):
                attempt()
        else:
            assert sum(len(split.skipped) for split in attempt()) == bad


@pytest.mark.parametrize("fault", [MemoryError(), OSError(errno.EIO, "Input/output error"), "unplugged"], ids=repr)
def test_a_fault_of_the_disk_or_the_memory_stops_packing_and_blames_no_file(tmp_path, decoded, monkeypatch, fault):
    data, real = write(tmp_path / "drive", classes(10, "train/") | classes(2, "val/")), Image.open

    def failing(*arguments, **options):
        if len(decoded) == 33:
            if fault != "unplugged":
                raise fault
            data.rename(tmp_path / "away")
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Cannot read val/.*same command"):
        patch.setattr(Image, "open", failing)
        patch.setattr(encoding, "cores", lambda: 1)
        load(data)
    if fault == "unplugged":
        (tmp_path / "away").rename(data)
    assert counts(load(data)) == {"train": 30, "val": 6}
    assert len(decoded) < 45


def test_links_to_a_drive_that_was_away_are_read_once_it_is_back(tmp_path, monkeypatch):
    data, drive = write(tmp_path / "data", classes(2)), write(tmp_path / "drive", {"x.png": mini.picture("red", 9)})
    (data / "red/x.png").symlink_to(drive / "x.png")
    real = packing.encoded

    def unplugged(*arguments):
        drive.rename(tmp_path / "away")
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(packing, "encoded", unplugged)
        assert load(data, val_fraction=0.0).splits["train"].skipped == ["red/x.png"]
    (tmp_path / "away").rename(drive)
    assert counts(load(data, val_fraction=0.0)) == {"train": 7}


def test_worker_processes_write_the_same_pack_and_their_death_is_one_line(tmp_path, monkeypatch):
    data = write(tmp_path / "data", classes(20, "train/") | {"train/red/empty.png": b""})
    alone = load(data, pack_dir=tmp_path / "alone", val_fraction=0.0).path
    monkeypatch.setattr(encoding, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(encoding, "cores", lambda: 2)
    helped = load(data, pack_dir=tmp_path / "helped", val_fraction=0.0).path
    assert all(path.read_bytes() == (helped / path.name).read_bytes() for path in alone.glob("*.*"))
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(UserError, match="has died"):
        load(data, pack_dir=tmp_path / "dying", val_fraction=0.0)


def test_what_was_understood_is_shown_from_a_cached_pack_too(tmp_path, alexnet):
    extra = {"train/two\nlines/0.png": mini.picture("red", 50), "val/pink/0.png": mini.picture("red", 51)}
    write(tmp_path, classes(3, "train/") | classes(2, "val/", ["red"]) | extra)
    for _ in range(2):
        lines = alexnet("prepare", tmp_path, "--config", tiny.__file__).splitlines()
        assert lines[0].startswith("4 classes; 10 train, 2 val images. Labels come from ")
        table = [
            ["train", "val"],
            ["3", "0", "blue"],
            ["3", "0", "green"],
            ["3", "2", "red"],
            ["1", "0", r"two\nlines"],
        ]
        assert [line.split() for line in lines[1:6]] == table
        assert lines[6] == "Left out 1 val images of classes that have no training images: pink."


def test_many_classes_are_sampled_with_the_largest_among_them(tmp_path):
    files = {f"c{i:02d}/0.png": mini.picture("red", i) for i in range(40)} | {"c07/1.png": mini.picture("red", 99)}
    table = [line.split() for line in load(write(tmp_path, files)).summary()[2:]]
    assert [table[0], table[-2], table[-1]] == [["1", "c00"], ["1", "c39"], ["and", "29", "more", "classes"]]
    assert ["2", "c07"] in table


def test_free_space_is_checked_before_anything_is_written(tmp_path, monkeypatch):
    data, usage = write(tmp_path / "data", classes(10)), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=5_000))
    with pytest.raises(UserError, match=r"needs about.*--pack-dir"):
        load(data, pack_dir=tmp_path / "packs")
    assert not list(tmp_path.glob("packs/*/*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=19_000))
    load(data, pack_dir=tmp_path / "packs")


def test_processes_that_ask_at_once_pack_once_and_start_no_jax(tmp_path):
    script = """import sys; from tests.data.miniatures import load
print(load(sys.argv[1]).fingerprint, "jax" in sys.modules)"""
    command = [sys.executable, "-c", script, write(tmp_path, classes(50))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    processes = [subprocess.Popen(command, text=True, **pipes) for _ in range(3)]
    outputs, notes = zip(*(process.communicate() for process in processes), strict=True)
    assert set(outputs) == {f"{load(tmp_path).fingerprint} False\n"}
    assert "".join(notes).count("Packing") == 1
