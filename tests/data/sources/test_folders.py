"""Class folders, on a disk and in archives."""

import tarfile
import unicodedata

import pytest
from PIL import Image

from alexnet_jax.errors import UserError
from tests.data.miniatures import (
    assert_labels_match_pixels,
    classes,
    counts,
    encoded,
    load,
    names,
    picture,
    tarred,
    write,
    zipped,
)
from tests.data.sources.marked import VAL, pictures, read

FORMS = {
    "folder": None,
    "data.zip": zipped,
    "data.tar": tarred,
    "data.tgz": lambda files: tarred({f"./{name}": file for name, file in files.items()}, "w:gz"),
}


def saved(folder, form, files):
    return write(folder, {form: FORMS[form](files)}) / form if FORMS[form] else write(folder / form, files)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrapper", ["", "my photos é/2024/"])
def test_every_form_is_the_same_data(tmp_path, form, wrapper):
    files = classes(10)
    junk = ["red/._0.png", "__MACOSX/red/._0.png", ".ipynb_checkpoints/a.png", "red/.ipynb_checkpoints/a.png"]
    messy = dict.fromkeys([*junk, "red/@eaDir/0.png/a.jpg"], picture("blue"))
    messy |= {".DS_Store": b"\0", "docs/notes.txt": b"notes", "red/clip.mp4": bytes(99)}
    messy |= dict(reversed(files.items()))
    dataset = load(saved(tmp_path, form, {wrapper + name: file for name, file in messy.items()}))
    assert dataset.classes == ("blue", "green", "red")
    assert counts(dataset) == {"train": 27, "val": 3}
    assert not any(split.skipped for split in dataset.splits.values())
    assert_labels_match_pixels(dataset)
    assert dataset.fingerprint == load(write(tmp_path / "clean", files)).fingerprint


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_splits_share_the_training_classes(tmp_path, val):
    files = classes(3, "Train/") | classes(2, f"{val}/", ["red"]) | classes(1, "test/", ["red", "green"])
    dataset = load(write(tmp_path, files))
    assert counts(dataset) == {"train": 9, "val": 2, "test": 2}
    assert_labels_match_pixels(dataset)


def test_splits_under_longer_names(tmp_path):
    files = classes(2, "seg_train/seg_train/") | classes(1, "seg_test/") | {"to predict/1.png": picture("red")}
    dataset = load(write(tmp_path, files))
    assert counts(dataset) == {"train": 6, "test": 3}
    assert_labels_match_pixels(dataset)


def test_a_folder_hides_the_built_in_set_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, classes(1, "shapes/")))
    assert load("shapes").classes == ("blue", "green", "red")


def test_evaluation_keeps_classes_that_training_lacks(tmp_path):
    files = classes(2, "train/", ["red", "green"]) | classes(1, "val/") | {"test/1.png": picture("red")}
    reading = read(tmp_path, files)
    assert {example.label for example in reading.splits["val"]} == {"red", "green", "blue"}
    assert reading.left_out == ["Left out 1 picture with no label: test/1.png."]


def test_a_train_may_be_a_vehicle(tmp_path):
    files = {f"{name}/{i}.png": picture("red", i) for name in ("train", "bus") for i in range(2)}
    assert load(write(tmp_path / "clear", files)).classes == ("bus", "train")
    with pytest.raises(UserError, match="whether train/ is a split or a class"):
        load(write(tmp_path / "unclear", classes(2, "train/") | {"bus/1.png": picture("red")}))


def test_nested_folders_and_links(tmp_path):
    write(tmp_path, {"data/red/2023/may/a.png": picture("red"), "far/a.png": picture("green")})
    (tmp_path / "data/green").symlink_to(tmp_path / "far")
    (tmp_path / "data/red/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/red/same.png").symlink_to("2023/may/a.png")
    (tmp_path / "data/red/gone.png").symlink_to("nowhere.png")
    (tmp_path / "data/notes.txt").symlink_to("nowhere.txt")
    dataset = load(tmp_path / "data")
    assert names(dataset.splits["train"]) == ["green/a.png", "red/2023/may/a.png", "red/same.png"]
    assert dataset.splits["train"].skipped == ["red/gone.png"]
    assert_labels_match_pixels(dataset)


def test_links_in_a_tar_stay_inside_it(tmp_path):
    write(tmp_path, {"outside.png": picture("blue")})
    links = {
        "red/hard.png": (tarfile.LNKTYPE, "red/0.png"),
        "red/soft.png": (tarfile.SYMTYPE, "0.png"),
        "red/out.png": (tarfile.SYMTYPE, str(tmp_path / "outside.png")),
        "crimson": (tarfile.SYMTYPE, "red"),
    }
    write(tmp_path, {"a.tar": tarred(classes(1, colours=["red", "green"]), links=links)})
    train = load(tmp_path / "a.tar").splits["train"]
    assert names(train) == ["crimson/0.png", "green/0.png", "red/0.png", "red/hard.png", "red/soft.png"]
    assert train.skipped == ["red/out.png"]


def test_a_folder_of_archives(tmp_path):
    files = {"train.zip": zipped(classes(2, "train/")), "val.tar": tarred(pictures("{c}/{i}.png", VAL[:3]))}
    dataset = load(write(tmp_path / "splits", files))
    assert counts(dataset) == {"train": 6, "val": 3}
    assert_labels_match_pixels(dataset)
    with pytest.raises(UserError, match=r"several archives.*old\.zip"):
        load(write(tmp_path / "several", files | {"old.zip": zipped(classes())}))


def test_accents_are_spelled_one_way(tmp_path):
    files = {unicodedata.normalize("NFD", "train/café/1.png"): picture("red"), "val/café/1.png": picture("red", 1)}
    dataset = load(saved(tmp_path, "data.zip", files | classes(1, "train/", ["green"])))
    assert (dataset.classes, counts(dataset)) == (("café", "green"), {"train": 2, "val": 1})


@pytest.mark.parametrize("form", FORMS)
def test_pictures_are_known_by_content(tmp_path, form):
    odd = {"red/x.JPEG": encoded(Image.new("RGBA", (8, 8), "red")), "red/bare": picture("red", kind="JPEG")}
    dataset = load(saved(tmp_path, form, classes(1) | odd))
    assert counts(dataset) == {"train": 5}
    assert_labels_match_pixels(dataset)


@pytest.mark.parametrize("archive", [zipped, tarred])
@pytest.mark.parametrize("name", ["../red/x.png", "red/../../x.png", "/red/x.png", "..\\x.png"])
def test_a_path_that_leaves_the_archive_is_refused(tmp_path, archive, name):
    with pytest.raises(UserError, match="leaves its folder"):
        load(write(tmp_path, {"data": archive(classes() | {name: picture("red")})}) / "data")


@pytest.mark.parametrize(("form", "length"), [("data.zip", 900), ("data.tgz", 900), ("data.tar", 4096)])
def test_a_download_that_was_cut_short_is_refused(tmp_path, form, length):
    with pytest.raises(UserError, match="fetch it again"):
        load(write(tmp_path, {form: FORMS[form](classes())[:length]}) / form)


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
@pytest.mark.parametrize("size", [2**60, -512])
def test_a_tar_header_with_a_false_size_is_refused(tmp_path, kind, size):
    member = tarfile.TarInfo("red/x.png")
    member.type, member.size = kind, size
    content = tarred(classes())[:1024] + member.tobuf(tarfile.GNU_FORMAT) + bytes(2048)
    with pytest.raises(UserError, match="as a zip or a tar"):
        load(write(tmp_path, {"data.tar": content}))


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        ({}, "missing", "No data at"),
        ({"a.png": picture("red")}, "", "no labelled pictures"),
        ({"a.png": picture("red")}, "a.png", "single picture"),
        ({"train/a.png": picture("red"), "test/a.png": picture("red")}, "", "no labelled pictures"),
        ({"notes.txt": b"hello"}, "notes.txt", "as a zip or a tar"),
        ({"a.tfrecord-00000-of-00001": bytes(16)}, "", "TFRecord"),
        (classes(2, colours=["red"]), "", "only one class"),
        (classes(2, "val/"), "", "none to train on"),
    ],
)
def test_mistakes_get_one_line(tmp_path, files, data, message):
    with pytest.raises(UserError, match=message) as error:
        load(write(tmp_path, files) / data)
    assert "\n" not in str(error.value)
