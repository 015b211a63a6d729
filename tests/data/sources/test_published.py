"""ImageNet, CIFAR-10, Caltech-256 and the generated shapes."""

import hashlib
import http.server
import os
import pickle
import threading
from functools import partial

import numpy as np
import pytest

from alexnet_jax.data.dataset import open_evaluation
from alexnet_jax.data.sources import cifar, shapes
from alexnet_jax.errors import UserError
from tests.data import miniatures as mini
from tests.data.miniatures import WNIDS, assert_labels_match_pixels, counts, load, names, tarred, write, zipped
from tests.data.sources.marked import read


def unpacked():
    train, val = mini.imagenet_pictures()
    files = {f"train/{wnid}/{name}": file for wnid, files in train.items() for name, file in files.items()}
    return files | {f"val/{name}": file for name, file in val.items()}


def sorted_into_classes(folder="val"):
    files = unpacked()
    for name, colour in zip(sorted(n for n in files if n.startswith("val")), mini.VAL_COLOURS, strict=True):
        files[name.replace("val/", f"{folder}/{WNIDS[colour]}/")] = files.pop(name)
    return files


def class_tars():
    tars = {f"train/{wnid}.tar": tarred(files) for wnid, files in mini.imagenet_pictures()[0].items()}
    return tars | {name: file for name, file in sorted_into_classes().items() if name.startswith("val")}


def first(files, count):
    return dict(list(files.items())[:count])


IMAGENETS = {
    "archives": (mini.imagenet_archives, ""),
    "the training archive": (mini.imagenet_archives, "ILSVRC2012_img_train.tar"),
    "unpacked": (lambda: unpacked() | mini.devkit(), ""),
    "class folders": (sorted_into_classes, ""),
    "class folders beside their archives": (lambda: sorted_into_classes() | mini.imagenet_archives(), ""),
    "validation in ILSVRC2012_val": (lambda: sorted_into_classes("ILSVRC2012_val") | mini.devkit(), ""),
    "validation in val_blurred": (lambda: sorted_into_classes("val_blurred") | mini.devkit(), ""),
    "validation under any name": (lambda: sorted_into_classes("checking"), ""),
    "validation twice": (lambda: unpacked() | sorted_into_classes("sorted") | mini.devkit(), ""),
    "a tar for each class": (class_tars, ""),
    "a tar for each class, some unpacked": (lambda: class_tars() | first(unpacked(), 3), ""),
    "training half unpacked": (lambda: first(unpacked(), 3) | mini.imagenet_archives(), ""),
    "validation half unpacked": (lambda: first(unpacked(), 8) | mini.imagenet_archives(), ""),
    "Kaggle": (mini.imagenet_kaggle, ""),
    "Kaggle's zip": (lambda: {"a.zip": zipped(mini.imagenet_kaggle())}, "a.zip"),
}


@pytest.mark.parametrize("form", IMAGENETS)
def test_imagenet_is_in_sorted_wnid_order_whatever_the_devkits(tmp_path, form):
    files, data = IMAGENETS[form]
    dataset = load(write(tmp_path, files()) / data)
    assert dataset.classes == ("n01440764", "n02100735", "n02119789")
    assert counts(dataset) == {"train": 6, "val": 5}
    assert_labels_match_pixels(dataset, WNIDS)


def test_imagenets_validation_archive_needs_only_the_devkit(tmp_path):
    write(tmp_path, mini.imagenet_archives())
    (tmp_path / "ILSVRC2012_img_train.tar").unlink()
    assert open_evaluation(str(tmp_path / "ILSVRC2012_img_val.tar"), resize=8)[1].labels.tolist() == [0, 0, 1, 2, 2]
    (tmp_path / "ILSVRC2012_devkit_t12.tar.gz").unlink()
    with pytest.raises(UserError, match=r"Put ILSVRC2012_devkit_t12\.tar\.gz"):
        open_evaluation(str(tmp_path), resize=8)


def test_imagenette_trains_on_some_of_imagenets_validation_pictures(tmp_path):
    files = {name.replace("val/", "train/"): file for name, file in sorted_into_classes().items()}
    files |= {f"val/{wnid}/{wnid}_9.JPEG": mini.picture(colour, 99) for colour, wnid in WNIDS.items()}
    assert {name: len(split) for name, split in read(tmp_path, files).splits.items()} == {"train": 11, "val": 3}


def test_a_missing_validation_image_never_shifts_the_labels(tmp_path):
    files = unpacked() | mini.devkit()
    del files["val/ILSVRC2012_val_00000002.JPEG"]
    with pytest.raises(UserError, match="labels 5 validation images, but there are 4"):
        load(write(tmp_path, files))


@pytest.mark.parametrize(("form", "protocol"), [("binary", None), ("python", 2), ("python", 4), ("python", 5)])
def test_cifar(tmp_path, form, protocol):
    files, images = mini.cifar_batches(form, protocol)
    dataset = load(write(tmp_path, {"cifar.tar.gz": tarred(files, "w:gz")}) / "cifar.tar.gz", resize=32)
    assert counts(dataset) == {"train": 15, "test": 5}
    assert (dataset.classes[0], dataset.classes[9]) == ("airplane", "truck")
    for split, first in ((dataset.splits["train"], 0), (dataset.splits["test"], 15)):
        order = sorted(range(first, first + len(split)), key=lambda i: i % 10)
        np.testing.assert_array_equal(mini.views(split), images[order])
        assert split.labels.tolist() == [i % 10 for i in order]
    assert load(write(tmp_path / "unpacked", files), resize=32).fingerprint == dataset.fingerprint


def test_cifar_as_python_2_pickled_it(tmp_path):
    images = np.stack([mini.noise(32, 32, seed) for seed in range(2)])
    planes = images.transpose(0, 3, 1, 2).reshape(2, -1)
    batch = mini.python2_batch(planes, [3, 7])
    np.testing.assert_array_equal(pickle.loads(batch, encoding="latin1")["data"], planes)
    dataset = load(write(tmp_path, {"data_batch_1": batch}), resize=32)
    assert dataset.classes == ("cat", "horse")
    np.testing.assert_array_equal(mini.views(dataset.splits["train"]), images)


def test_a_pickle_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with pytest.raises(UserError, match=r"data_batch_1 asks for '\w+\.mkdir'"):
        load(write(tmp_path, {"data_batch_1": pickle.dumps({"data": Trap()})}))
    assert not (tmp_path / "sprung").exists()


def test_cifar10_is_downloaded_once_and_checked(tmp_path, monkeypatch):
    archive = tarred(mini.cifar_batches("binary")[0], "w:gz")
    served = write(tmp_path / "served", {"cifar-10-binary.tar.gz": archive})
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.server_port}/cifar-10-binary.tar.gz")
    with server:
        with pytest.raises(UserError, match="checksum"):
            load("cifar10")
        monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(archive).hexdigest())
        first = load("cifar10")
        server.shutdown()
    assert (counts(first), load("cifar10").path) == ({"train": 15, "test": 5}, first.path)
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "offline"))
    with pytest.raises(UserError, match=r"put it at .*offline/downloads/cifar-10-binary\.tar\.gz"):
        load("cifar10")


def test_caltech_256(tmp_path):
    folders = {"red": "056.dog", "green": "198.spider", "blue": "257.clutter"}
    files = {f"{f}/{f[:3]}_{i:04d}.jpg": mini.picture(c, i, "JPEG") for c, f in folders.items() for i in range(8)}
    files |= {"198.spider/RENAME2": b"#!/bin/sh", "056.dog/greg/vision309.jpg": mini.picture("blue")}
    files = {f"256_ObjectCategories/{name}": file for name, file in files.items()}
    backwards = write(tmp_path / "a", {"256_ObjectCategories.tar": tarred(dict(reversed(files.items())))})
    one, two = (load(data, train_per_class=5, split_seed=3) for data in (backwards, write(tmp_path / "b", files)))
    assert counts(one) == {"train": 15, "test": 9}
    assert_labels_match_pixels(one, folders)
    assert one.record() == two.record()
    assert not set(names(one.splits["train"])) & set(one.record()["held_out"]["test"])
    assert [one.record()[key] for key in ("train_per_class", "split_seed", "clutter")] == [5, 3, "kept as a class"]


def test_shapes_are_distinct_balanced_and_safe_to_flip():
    dataset = load("shapes", resize=32)
    assert counts(dataset) == {"train": 6000, "val": 1000}
    assert np.bincount(dataset.splits["val"].labels).tolist() == [100] * 10
    assert len({digest for split in dataset.splits.values() for digest in split.rows["digest"]}) == 7000
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 500))
    for outline in shapes.OUTLINES.values():
        np.testing.assert_allclose(outline(-x, y), outline(x, y))
