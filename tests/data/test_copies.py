"""Copies and near-copies: finding them, keeping them together, and never scoring what is trained on."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from alexnet_jax.config import Input
from alexnet_jax.data.copies import SKETCH, copy_groups, find_groups, sketch
from alexnet_jax.data.dataset import open_validation
from alexnet_jax.data.sources.locate import locate
from alexnet_jax.data.splitting import Rule, hold_out
from alexnet_jax.errors import UserError
from tests.data.miniatures import classes, counts, encoded, load, names, noise, picture, tarred, write
from tests.tiny import write_colours


def photo(seed, size=(96, 72)):
    """Broad shapes and fine grain."""
    broad = np.asarray(Image.fromarray(noise(5, 6, seed)).resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray((broad * 0.9 + noise(*size[::-1], seed) * 0.1).astype(np.uint8))


COPIES = {
    "same.png": encoded,
    "again.jpg": lambda image: encoded(image, "JPEG", quality=40),
    "half.jpg": lambda image: encoded(image.resize((image.width // 2, image.height // 2)), "JPEG", quality=85),
    "larger.webp": lambda image: encoded(image.resize((150, 112)), "WEBP"),
}


def album(each=12, copies=("same.png",)):
    """Files called CLASS/PHOTO-KIND."""
    photos = {f"{label}/{i}": photo(100 * n + i) for n, label in enumerate("ab") for i in range(each)}
    files = {f"{name}-original.png": encoded(image) for name, image in photos.items()}
    return files | {f"{name}-{kind}": COPIES[kind](image) for name, image in photos.items() for kind in copies}


def shown(split):
    return {name.partition("-")[0] for name in names(split)}


def split_by_names(folder, **fields):
    listing = hold_out(locate(str(folder)).list().splits, Rule(**fields))
    return {name: {example.file.name for example in examples} for name, examples in listing.items()}


def grouped(images, labels=None):
    sketches = np.frombuffer(b"".join(sketch(image.convert("RGB")) for image in images), SKETCH)
    labels = np.arange(len(images)) if labels is None else np.array(labels)
    return sorted(group.tolist() for group in find_groups(np.arange(len(images)), sketches, labels))


@pytest.mark.parametrize("kind", COPIES)
def test_copies_stay_together_and_the_splits_keep_their_sizes(tmp_path, kind):
    fractions = {"val_fraction": 0.25, "test_fraction": 0.25}
    dataset = load(write(tmp_path, album(copies=[kind])), **fractions)
    assert sum(len(shown(split)) for split in dataset.splits.values()) == 24
    assert sum(counts(dataset).values()) == 48
    assert all(8 <= counts(dataset)[name] <= 16 for name in ("val", "test"))
    before = split_by_names(tmp_path, **fractions)
    for name, split in dataset.splits.items():  # only pairs that crossed have moved
        assert shown(split) <= {file.partition("-")[0] for file in before[name]}
    assert any(line.startswith("Moved") for line in dataset.summary())


def test_the_split_is_the_same_in_any_order_and_at_any_size(tmp_path):
    files = album(copies=["half.jpg", "again.jpg"])
    write(tmp_path, {"all.tar": tarred(dict(reversed(files.items())))})
    folder, archive = load(write(tmp_path / "folder", files)), load(tmp_path / "all.tar", resize=20, encoding="jpeg")
    assert folder.fingerprint == archive.fingerprint


def test_a_small_class_of_copies_keeps_an_image_on_each_side(tmp_path):
    dataset = load(write(tmp_path, album(3, COPIES)), val_fraction=0.1)
    assert dataset.counts() == {"train": [10, 10], "val": [5, 5]}


def test_counted_training_images_stay_and_their_copies_are_left_out(tmp_path):
    dataset = load(write(tmp_path, album(copies=["half.jpg"])), train_per_class=5)
    assert set(names(dataset.splits["train"])) == split_by_names(tmp_path, train_per_class=5)["train"]
    assert len(shown(dataset.splits["train"])) + len(shown(dataset.splits["test"])) == 24


def test_without_copies_the_names_alone_decide(tmp_path):
    write_colours(tmp_path, 40)
    write(tmp_path, album(20, ()) | {f"plain/{i}.png": encoded(Image.new("L", (30, 30), 100 + i)) for i in range(4)})
    dataset = load(tmp_path, val_fraction=0.5)
    assert {name: set(names(s)) for name, s in dataset.splits.items()} == split_by_names(tmp_path, val_fraction=0.5)
    assert copy_groups(dataset.with_copies) == []


def test_look_alikes_are_not_copies():
    scene = photo(0, (320, 240))
    marked = [scene.copy() for _ in range(2)]
    marked[0].paste("black", (40, 40, 70, 70))
    marked[1].paste("white", (200, 100, 230, 130))
    recoloured = Image.merge("RGB", scene.split()[::-1])
    assert grouped([scene, *marked, recoloured, scene.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]) == []


def test_a_class_from_a_fixed_camera_is_not_one_picture():
    frames = [Image.fromarray(np.asarray(photo(0)) // 2 + noise(72, 96, seed) // 32) for seed in range(8)]
    assert grouped(frames) == [list(range(8))]
    assert grouped(frames, labels=[0] * 8) == []


def test_many_versions_of_one_picture_are_one_group():
    sizes, qualities = [(96, 72), (40, 30), (64, 48)], range(88, 98)
    versions = [encoded(photo(0).resize(size), "JPEG", quality=quality) for size in sizes for quality in qualities]
    assert grouped([*(Image.open(io.BytesIO(file)) for file in versions), photo(1)]) == [list(range(30))]


@pytest.mark.parametrize("val_fraction", [0.0, 0.3])  # without sketches in the pack, and with
def test_a_data_sets_groups(tmp_path, val_fraction):
    splits = load(write(tmp_path, album(4, COPIES)), resize=48, val_fraction=val_fraction).with_copies
    groups = [[splits[name].name(i).partition("-")[0] for name, i in group] for group in copy_groups(splits)]
    assert sorted(groups) == [[f"{label}/{i}"] * 5 for label in "ab" for i in range(4)]


def test_a_sources_own_splits_are_not_scored_on_what_is_trained_on(tmp_path):
    twice = picture("red", 77)
    odd = {"val/red/copy.png": picture("red", 0), "val/red/x.png": twice, "test/blue/x.png": twice}
    odd |= {"train/green/also red.png": picture("red", 1)}
    dataset = load(write(tmp_path, classes(3, "train/") | classes(2, "val/") | classes(1, "test/") | odd))
    assert counts(dataset) == {"train": 10, "val": 6, "test": 3}
    assert dataset.record()["not_scored"] == {"val": ["val/red/copy.png", "val/red/x.png"], "test": ["test/blue/x.png"]}
    assert dataset.left_out == (
        "2 train images are also in another class: train/green/also red.png, train/red/1.png.",
        "1 val images are copies of training images, and are not scored: val/red/copy.png.",
        "1 val images are also in another class, and are not scored: val/red/x.png.",
        "1 test images are also in another class, and are not scored: test/blue/x.png.",
    )


def test_a_test_folder_equal_to_the_training_folder_is_no_split(tmp_path):
    shutil.copytree(write(tmp_path / "train", classes(4)), tmp_path / "test")
    dataset = load(tmp_path)
    assert counts(dataset) == {"train": 12} and len(dataset.not_scored()["test"]) == 12


def test_a_training_picture_saved_again_without_loss_is_not_scored(tmp_path):
    again = {"test/a/again.bmp": encoded(photo(0), "BMP"), "test/a/new.png": encoded(photo(50))}
    dataset = load(write(tmp_path, {f"train/{name}": file for name, file in album(2, ()).items()} | again))
    assert dataset.not_scored() == {"test": ["test/a/again.bmp"]}


def test_validation_in_folders_needs_none_of_a_tables_flags(tmp_path):
    dataset, flags = load(write(tmp_path / "data", classes(3))), Input(file_column="file", label_column="kind")
    other = write(tmp_path / "other", classes(1, "val/"))
    assert open_validation(str(other), dataset, flags, resize=8).labels.tolist() == [0, 1, 2]


def test_validation_images_given_apart(tmp_path, capfd):
    dataset = load(write(tmp_path / "data", classes(10)))
    trained = {"red/copy.png": (tmp_path / "data" / names(dataset.splits["train"])[-1]).read_bytes()}
    write(tmp_path / "other", classes(2, "val/", ["red"]) | {f"val/{name}": file for name, file in trained.items()})
    write(tmp_path / "other", {"val/pink/0.png": picture("red", 500)})
    split = open_validation(str(tmp_path / "other"), dataset, Input(), resize=8)
    assert "no training images: pink" in capfd.readouterr().err
    both = dataset.with_validation(split)
    assert both.counts()["val"] == [0, 0, 2] and both.not_scored() == {"val": ["val/red/copy.png"]}
    assert both.fingerprint != dataset.fingerprint and both.record()["held_out"] == {}
    with pytest.raises(UserError, match="Every validation image is a training image"):
        dataset.with_validation(dataset.splits["train"])
