"""Transfer learning from the same pretrained convolutions, on balanced and on unequal classes.

    TORCH_PYTHON=... python benchmarks/transfer.py WEIGHTS.safetensors DATA [--seeds 0 1 2] [--only NAME ...] [--write]

DATA has train/ and test/ class folders, or Fashion-MNIST's four .gz files. Only the first 1,000 training images of
each class are drawn from, so that recipes can be chosen on the others.

Balanced: each class gives 100 training, 10 validation and 200 test images.
Unequal: each seed draws five classes and 301 files, 8 of them under a wrong label and 25 of them copies.

Seconds are whole processes, packing included, and leave out scoring the test images.
"""

import argparse
import gzip
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from running import CHECKOUT, alexnet, pytorch
from tables import Table, machine

POOL, TESTED = 1000, 200  # images of each class
UNEQUAL, WRONG, COPIES = (131, 90, 60, 16, 4), 8, 25

type Files = dict[str, dict[str, list[Path]]]  # by split and class


class Result(NamedTuple):
    accuracy: float  # on the test images, whose classes are of one size
    seconds: float
    reported: dict[str, float] | None = None  # what the run itself expected


def list_files(source: Path, scratch: Path) -> Files:
    if not (source / "train").is_dir():
        for split, prefix in (("train", "train"), ("test", "t10k")):
            images, labels = (gzip.decompress(path.read_bytes()) for path in sorted(source.glob(f"{prefix}-*.gz")))
            pixels, numbers = np.frombuffer(images[16:], np.uint8).reshape(-1, 28, 28), np.frombuffer(labels[8:], "u1")
            for label in np.unique(numbers):
                (folder := scratch / split / str(label)).mkdir(parents=True)
                for index in np.flatnonzero(numbers == label)[: POOL if split == "train" else TESTED]:
                    Image.fromarray(pixels[index]).save(folder / f"{index:05}.png")
        source = scratch
    return {
        split: {folder.name: sorted(folder.iterdir())[:most] for folder in sorted((source / split).iterdir())}
        for split, most in (("train", POOL), ("test", TESTED))
    }


def copy(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, file in enumerate(files):
        shutil.copy(file, folder / f"{number:04}{file.suffix}")


def draw_balanced(files: Files, seed: int, folder: Path) -> None:
    """The same images for every seed."""
    for name, train in files["train"].items():
        copy(train[:100], folder / "fit/train" / name)
        copy(train[100:110], folder / "fit/val" / name)
        copy(files["test"][name], folder / "test" / name)
    for split in ("train", "val"):
        (folder / split).symlink_to(folder / "fit" / split)


def draw_unequal(files: Files, seed: int, folder: Path) -> None:
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(files["train"]))[: len(UNEQUAL)]
    labels = np.repeat(np.arange(len(UNEQUAL)), UNEQUAL)
    copies, wrong, _ = np.split(rng.permutation(len(labels)), [COPIES, COPIES + WRONG])
    classes = labels.copy()
    classes[wrong] = (labels[wrong] + rng.integers(1, len(UNEQUAL), WRONG)) % len(UNEQUAL)
    drawn = np.array([files["train"][names[c]][i] for c, i in zip(classes, rng.permutation(POOL), strict=False)])
    for place in copies:
        drawn[place] = drawn[rng.choice(np.setdiff1d(np.flatnonzero(labels == labels[place]), copies))]
    for label, name in enumerate(names):
        copy(list(drawn[labels == label]), folder / "fit" / name)
        copy(files["test"][name], folder / "test" / name)


def ours(config: str, *flags: object) -> Callable[[argparse.Namespace, Path, int], Result]:
    def measure(options: argparse.Namespace, data: Path, seed: int) -> Result:
        run, packs, command = data / "run", ("--pack-dir", data / "packs"), partial(alexnet, checkout=options.checkout)
        places = "--data", data / "fit", "--out", run, *packs
        seconds = command(
            "train", "--config", config, "--init", options.weights, "--seed", seed, *places, *flags
        ).seconds
        scores = json.loads(command("eval", run, "--data", data / "test", *packs, "--json").output)
        reported = json.loads((run / "results.json").read_text()).get("mean_over_classes")
        return Result(scores["top1"], seconds, reported)

    return measure


def baseline(options: argparse.Namespace, data: Path, seed: int) -> Result:
    return Result(*json.loads(pytorch("transfer.py", weights=options.weights, data=data, seed=seed).output)[-1])


EXPERIMENTS = {
    "pytorch": (draw_balanced, baseline),
    "caltech256": (draw_balanced, ours("caltech256", "--input.test-fraction", 0)),
    "finetune": (draw_balanced, ours("finetune")),
    "unequal": (draw_unequal, ours("finetune")),
    "unequal-data-shares": (draw_unequal, ours("finetune", "--class-shares", "data")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--checkout", type=Path, default=CHECKOUT, help="measure another version of the project")
    parser.add_argument("--write", action="store_true", help="put the rows into docs/transfer.md")
    options = parser.parse_args()
    if options.write and options.checkout != CHECKOUT:
        parser.error("--write is for this checkout's results")
    kind = "folders" if (options.source / "train").is_dir() else "Fashion-MNIST"
    caption = f"`{options.source.name}`, on {machine(pytorch='TORCH_PYTHON' in os.environ)}:"
    seeds = ", ".join(map(str, options.seeds))
    headings = "Experiment", f"Seeds {seeds}", "Mean", "The intervals that the runs reported", "Seconds"
    table = Table("transfer.md", kind, headings, caption, options.write, [f"`{name}`" for name in EXPERIMENTS])
    with tempfile.TemporaryDirectory() as scratch:
        files = list_files(options.source, Path(scratch, "source"))
        for name in options.only:
            (draw, measure), runs = EXPERIMENTS[name], []
            for seed in options.seeds:
                draw(files, seed, data := Path(scratch, f"{name}-{seed}"))
                runs.append(measure(options, data, seed))
                print(f"{name}, seed {seed}: {runs[-1]}", file=sys.stderr, flush=True)
            accuracy, seconds = np.transpose([run[:2] for run in runs])
            intervals = (f"{100 * r.reported['low']:.1f}–{100 * r.reported['high']:.1f}" for r in runs if r.reported)
            each, mean = ", ".join(f"{100 * x:.1f}" for x in accuracy), f"**{100 * accuracy.mean():.1f}**"
            table.add(f"`{name}`", each, mean, ", ".join(intervals), f"{seconds.mean():.0f}")


if __name__ == "__main__":
    main()
