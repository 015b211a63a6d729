"""Tiny data sets in every layout. A picture's colour gives its class away, so pixels can vouch for labels."""

import io
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from alexnet_jax.config import Input
from alexnet_jax.data.dataset import open_dataset

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
WNIDS = {"red": "n02119789", "green": "n01440764", "blue": "n02100735"}  # in the devkit's order, not sorted


def encoded(image, kind="PNG", **options) -> bytes:
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def noise(height, width, seed=0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def pixels(colour, seed=0, side=8) -> np.ndarray:
    return (noise(side, side, seed) // 16 + COLOURS[colour]).astype(np.uint8)


def picture(colour, seed=0, kind="PNG") -> bytes:
    return encoded(pixels(colour, seed), kind)


def classes(count=3, prefix="", colours=tuple(COLOURS)) -> dict[str, bytes]:
    first = 1000 * ("val" in prefix.lower()) + 2000 * ("test" in prefix.lower())  # copies would not be scored
    return {f"{prefix}{colour}/{i}.png": picture(colour, first + i) for colour in colours for i in range(count)}


def write(folder: Path, files: dict[str, bytes]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tarred(files: dict[str, bytes], mode="w", links=None) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        for name, (kind, target) in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    return archive.getvalue()


def zipped(files: dict[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, content in files.items():
            zip_file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def load(data, resize=8, pack_dir=None, **fields):
    return open_dataset(str(data), Input(**fields), resize=resize, pack_dir=pack_dir and str(pack_dir))


def counts(dataset) -> dict[str, int]:
    return {name: len(split) for name, split in dataset.splits.items()}


def names(split) -> list[str]:
    return [split.name(i) for i in range(len(split))]


def views(split):
    return np.stack([split.view(i) for i in range(len(split))])


def assert_labels_match_pixels(dataset, names=None):
    """`names` gives the class of each colour, if that is not the colour's own name."""
    for split in dataset.splits.values():
        seen = [list(COLOURS)[view.mean((0, 1)).argmax()] for view in views(split)]
        assert [dataset.classes[label] for label in split.labels] == [(names or {}).get(c, c) for c in seen]


VAL_COLOURS = ["blue", "red", "green", "green", "red"]


def imagenet_pictures() -> tuple[dict[str, dict[str, bytes]], dict[str, bytes]]:
    train = {w: {f"{w}_{i}.JPEG": picture(c, i, "JPEG") for i in range(2)} for c, w in WNIDS.items()}
    val = {f"ILSVRC2012_val_{i:08d}.JPEG": picture(c, 9 + i, "JPEG") for i, c in enumerate(VAL_COLOURS, 1)}
    return train, dict(reversed(val.items()))  # the real archive is not in name order either


def devkit() -> dict[str, bytes]:
    from scipy.io import savemat

    rows = [(i, wnid, colour, "", 0) for i, (colour, wnid) in enumerate(WNIDS.items(), 1)]
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array([*rows, (4, "n00001740", "entity", "", 3)], fields)[:, None]})
    truth = "".join(f"{list(WNIDS).index(colour) + 1}\n" for colour in VAL_COLOURS).encode()
    folder = "ILSVRC2012_devkit_t12/data"
    return {f"{folder}/meta.mat": meta.getvalue(), f"{folder}/ILSVRC2012_validation_ground_truth.txt": truth}


def imagenet_archives() -> dict[str, bytes]:
    train, val = imagenet_pictures()
    return {
        "ILSVRC2012_img_train.tar": tarred({f"{wnid}.tar": tarred(files) for wnid, files in train.items()}),
        "ILSVRC2012_img_val.tar": tarred(val),
        "ILSVRC2012_devkit_t12.tar.gz": tarred(devkit(), "w:gz"),
    }


def imagenet_kaggle() -> dict[str, bytes]:
    train, val = imagenet_pictures()
    rows = [f"ILSVRC2012_val_{i:08d},{WNIDS[c]} 1 2 3 4 \n" for i, c in enumerate(VAL_COLOURS, 1)]
    root = "ILSVRC/Data/CLS-LOC"
    return {
        **{f"{root}/train/{w}/{name}": file for w, files in train.items() for name, file in files.items()},
        **{f"{root}/val/{name}": file for name, file in val.items()},
        f"{root}/test/ILSVRC2012_test_00000001.JPEG": picture("red", kind="JPEG"),
        "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000001.xml": b"<annotation/>",
        "LOC_val_solution.csv": "".join(["ImageId,PredictionString\n", *reversed(rows)]).encode(),
    }


def cifar_batches(form: str, protocol=2) -> tuple[dict[str, bytes], np.ndarray]:
    """The files of the binary or the Python form, and their 20 images. Image i is of class i mod 10."""
    images = np.stack([noise(32, 32, seed) for seed in range(20)])
    planes, labels = images.transpose(0, 3, 1, 2).reshape(20, -1), np.arange(20, dtype=np.uint8) % 10
    files = {}
    for name, part in {"test_batch": np.s_[15:], "data_batch_2": np.s_[8:15], "data_batch_1": np.s_[:8]}.items():
        if form == "binary":
            files[f"cifar-10-batches-bin/{name}.bin"] = np.c_[labels[part], planes[part]].tobytes()
        else:
            batch = {b"data": planes[part], b"labels": labels[part].tolist(), b"batch_label": b"batch"}
            files[f"cifar-10-batches-py/{name}"] = pickle.dumps(batch, protocol)
    return files, images


def python2_batch(planes: np.ndarray, labels: list[int]) -> bytes:
    """A batch in the opcodes of the official files, which Python 2 wrote: bytes are `str`."""
    return b"".join(
        [
            b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R",
            b"(K\x01K%cM\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R" % len(labels),
            b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89",
            b"T" + planes.size.to_bytes(4, "little") + planes.tobytes() + b"tb",
            b"U\x06labels](" + b"".join(b"K%c" % label for label in labels) + b"eu.",
        ]
    )
