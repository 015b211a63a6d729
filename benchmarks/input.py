"""The speed of packing and loading.

python benchmarks/input.py speed FOLDER    class folders of real JPEGs, beside torchvision (TORCH_PYTHON)
python benchmarks/input.py planning        the host's work for a step whose images are on the device
python benchmarks/input.py scale           time and memory with up to 1.3 million tiny pictures
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from tables import Table, machine

from alexnet_jax.config import Input
from alexnet_jax.data.cores import cores
from alexnet_jax.data.crops import Crop
from alexnet_jax.data.dataset import open_dataset
from alexnet_jax.data.images import find_pictures
from alexnet_jax.data.memory import in_memory_split
from alexnet_jax.data.order import choose_stripes

BATCH = 128


def repeat(pictures: list[Path], folder: Path, count: int) -> None:
    """Class folders of `count` links to these pictures."""
    for i, picture in zip(range(count), itertools.cycle(pictures)):
        path = folder / picture.parent.name / f"{i}{picture.suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(picture.resolve())


def torchvision(folder: Path, crop: str, output: str) -> float:
    peer = [os.environ["TORCH_PYTHON"], Path(__file__).parent / "peers/input.py"]
    return float(subprocess.check_output([*peer, folder, crop, output, str(cores()), str(BATCH)]))


def pack(folder: Path, encoding: str, resize: int):
    start = time.perf_counter()
    settings = Input(encoding=encoding, val_fraction=0.0)
    dataset = open_dataset(str(folder), settings, resize=resize, pack_dir=f"{folder}-packs")
    return dataset.path, time.perf_counter() - start


def feed_of(split, batch: int, place: str, workers: int | None = None):
    import jax  # late, to keep it out of the memory that packing is charged with

    from alexnet_jax.feed.training import Feed

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P())
    stripes = choose_stripes(len(split), batch)
    return closing(Feed(split, sharding, batch=batch, seed=0, stripes=stripes, place=place, workers=workers))


def timed(batches, seconds: float, least: int = 0) -> tuple[float, float]:
    """Steps a second, and this process's CPU seconds a step, over at least so many seconds and steps."""
    steps, start, cpu = 0, time.perf_counter(), time.process_time()
    while steps < least or time.perf_counter() - start < seconds:
        next(batches).result()
        steps += 1
    return steps / (time.perf_counter() - start), (time.process_time() - cpu) / steps


def delivered(path: Path, crop: str, workers: int) -> tuple[float, float]:
    """Images/s that arrive on the device from a pack in the page cache, and the trainer's CPU seconds for each.

    Those leave out the calls that send arrays to the device.
    """
    from alexnet_jax.feed.shards import Shards

    sending, send = [], Shards.send

    def timed_send(*arguments):
        start, array = time.thread_time(), send(*arguments)
        sending.append(time.thread_time() - start)
        return array

    split = open_dataset(str(path), Input(), resize=256).splits["train"]
    with split.path.open("rb") as records:  # torchvision's files are cached too; else this times the disk
        while records.read(2**22):
            pass
    with feed_of(split, BATCH, "host", workers) as feed, patch.object(Shards, "send", timed_send):
        batches = feed.batches(Crop(crop, 224, 256), 0)
        timed(batches, 1.0, least=20)  # the workers start, and touch their buffers
        sending.clear()
        start = time.perf_counter()
        steps, cpu = timed(batches, 3.0, least=len(split) // BATCH)
        transfer = sum(sending) / (time.perf_counter() - start) / steps
    return steps * BATCH, (cpu - transfer) / BATCH


def loaded(path: Path) -> float:
    """Images/s that are decoded into pages on the device, from the call to its end."""
    split = open_dataset(str(path), Input(), resize=256).splits["train"]
    with feed_of(split, BATCH, "device") as feed:
        start = time.perf_counter()
        feed.load(lambda: None)
        return len(split) / (time.perf_counter() - start)


def speed(source: Path, scratch: Path, count: int, write: bool) -> None:
    folder, pictures = scratch / "images", find_pictures(source)
    repeat(pictures, folder, count)
    caption = f"{len(pictures):,} files, repeated to {count:,}, on {machine(pytorch=True)}:"
    headings = "Work", "Images/s", "× tuned torchvision", "Trainer's CPU, µs an image"
    table, tuned = Table("input.md", "loading", headings, caption, write), {}
    for crop in ("random", "resized"):
        usual, tuned[crop] = (torchvision(folder, crop, output) for output in ("float32", "uint8"))
        table.add(f"torchvision, {crop} crops, tuned (and usual)", f"{tuned[crop]:,.0f} ({usual:,.0f})", "", "")

    def report(work: str, crop: str, rate: float, cpu: float | None = None) -> None:
        table.add(work, f"{rate:,.0f}", f"{rate / tuned[crop]:.1f}", f"{cpu * 1e6:.1f}" if cpu else "")

    for encoding in ("jpeg", "raw"):
        path, seconds = pack(folder, encoding, 256)
        report(f"Packing as `{encoding}`", "random", count / seconds)
        for crop in ("random", "resized"):
            report(f"A `{encoding}` pack, {crop} crops", crop, *delivered(path, crop, cores()))
        if encoding == "jpeg":
            report("A `jpeg` pack, random crops, one worker", "random", *delivered(path, "random", 1))
            report("Loading a `jpeg` pack onto the device", "random", loaded(path))


def planning(count: int, write: bool) -> None:
    """Images of 8×8 pixels stand for ImageNet's: the host's work depends only on their number."""
    images = np.broadcast_to(np.uint8(0), (count, 8, 8, 3))
    split = in_memory_split((images, np.arange(count) % 1000), resize=8, classes=None)
    caption = f"For {count:,} images, on {machine()}:"
    table = Table("input.md", "planning", ("Batch", "`random`", "`resized`"), caption, write)
    for batch in (8, 1024, 8192):
        with feed_of(split, batch, "device", workers=0) as feed:
            feed.load(lambda: None)
            cells = []
            for crop in ("random", "resized"):
                with closing(feed.batches(Crop(crop, 7, 8), 0)) as batches:
                    cells.append(f"{timed(batches, 1.0)[1] * 1e6:,.0f}")
            table.add(f"{batch:,}", *cells)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def pack_tiny(folder: Path):
    return *pack(folder, "auto", 8), peak_megabytes()


def load_tiny(path: Path):
    """Seconds to the first batch, and peak memory after a tenth of an epoch, after one and after two."""
    start = time.perf_counter()
    split = open_dataset(str(path), Input(), resize=8).splits["train"]
    with feed_of(split, 1000, "host") as feed:
        batches = feed.batches(Crop("random", 8, 8), 0)
        next(batches).result()
        first, peaks = time.perf_counter() - start, []
        for epochs in (0.1, 0.9, 1):
            timed(batches, 0, least=max(1, int(epochs * len(split) / 1000)))
            peaks.append(round(peak_megabytes()))
    return first, peaks


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def scale(scratch: Path, most: int, write: bool) -> None:
    rng = np.random.default_rng(0)
    originals = [scratch / "originals" / f"{label:04d}" / "image.bmp" for label in range(1000)]
    for path in originals:
        path.parent.mkdir(parents=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(path)
    headings = "Files", "Packing, s", "Its peak MB", "First batch, s", "Peak MB after 0.1, 1 and 2 epochs"
    table = Table("input.md", "scale", headings, f"On {machine()}:", write)
    for count in (most // 100, most // 10, most):
        repeat(originals, scratch / str(count), count)
        path, seconds, megabytes = in_new_process(pack_tiny, scratch / str(count))
        first, peaks = in_new_process(load_tiny, path)
        table.add(f"{count:,}", f"{seconds:.1f}", f"{megabytes:,.0f}", f"{first:.1f}", ", ".join(map(str, peaks)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "planning", "scale"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--count", type=int, help="files: 20,000 for speed, and otherwise 1,300,000")
    parser.add_argument("--write", action="store_true", help="put the table into docs/input.md")
    options = parser.parse_args()
    if options.what == "speed" and not (options.folder and "TORCH_PYTHON" in os.environ):
        parser.error("speed needs a FOLDER of class folders, and TORCH_PYTHON set to a Python with torchvision")
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "speed":
            speed(options.folder, Path(scratch), options.count or 20_000, options.write)
        elif options.what == "planning":
            planning(options.count or 1_300_000, options.write)
        else:
            scale(Path(scratch), options.count or 1_300_000, options.write)
