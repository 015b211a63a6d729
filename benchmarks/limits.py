"""What has a limit and no peer.

python benchmarks/limits.py [help] [checkpoint] [host] [waiting] [evaluation] [--write]
"""

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import grain
import jax
import numpy as np
import optax
from running import alexnet
from tables import Table, machine

from alexnet_jax import AlexNet, Conv, fit, train
from alexnet_jax.config import Config, Input, Model
from alexnet_jax.console import console
from alexnet_jax.runs.settle import settle
from alexnet_jax.store.metrics import read_metrics
from alexnet_jax.training import loop
from alexnet_jax.training.inputs import noise
from alexnet_jax.training.stages import plan_stages

EVERY, SAVES = 4, 3
type Rows = Iterator[tuple[str, str, str]]  # what was measured, the result and its target


def help_seconds(_: Path) -> Rows:
    yield "`alexnet --help`", f"{statistics.median(alexnet('--help').seconds for _ in range(5)):.2f} s", "0.3 s"


def checkpoint(out: Path) -> Rows:
    """`torchvision` at batch 128: a run that saves every few steps, against one that saves only at its end."""
    flags = "train", "--config", Path(__file__).with_name("plain_sgd.py"), "--data", "synthetic", "--log-every", 1
    flags += "--model.variant", "torchvision", "--stop-at"
    alexnet(*flags, 1, "--out", out / "compiled")
    once = alexnet(*flags, EVERY * (SAVES + 1), "--out", out / "once")
    often = alexnet(*flags, EVERY * (SAVES + 1), "--out", out / "often", "--checkpoint-every", EVERY)
    step = statistics.median(128 / row["images_per_second"] for row in read_metrics(out / "once"))
    cost = (often.seconds - once.seconds) / SAVES
    share = f"{cost:.1f} s, or {cost / loop.CHECKPOINT_SECONDS:.1%} of the default five minutes"
    yield "A checkpoint of `torchvision`", share, "5%, with evaluating"
    yield "Its peak memory at batch 128, saving every four steps", f"{often.peak_bytes / 1e9:.1f} GB", "3 GB"

    job = settle(Config(data="synthetic", model=Model("torchvision"), out=str(out / "none")), jax.devices()[:1])
    inputs = noise(job, stage := plan_stages(job)[0])
    done = stage.step.trace(inputs.cut, inputs.shapes).lower().cost_analysis()["flops"]
    square, product = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.matmul)
    rate = 2 * 2048**3 / min(timeit.repeat(lambda: product(square, square).block_until_ready(), number=1, repeat=10))
    share = f"{done / step / rate:.0%} of {rate / 1e9:.0f} GFLOP/s, for {done / 1e9:.0f} GFLOP"
    yield "Its step's arithmetic, beside a large matrix product's", share, ""


def host(out: Path, steps: int = 20_000) -> Rows:
    """The training thread's time outside the compiled step's call, rows included, for one convolution of one filter."""
    spent: dict[str, float] = {}

    def advance(
        self: loop.Loop, stage: Any, step: Callable[..., Any], *rest: Any, usual: Any = loop.Loop.advance
    ) -> int:
        def timed(*arguments: Any) -> Any:
            spent["besides"] += time.thread_time()
            result = step(*arguments)
            spent["besides"] -= time.thread_time()
            return result

        spent["besides"] -= time.thread_time()
        request = usual(self, stage, timed, *rest)
        spent["besides"] += time.thread_time()
        return request

    images = np.random.default_rng(0).integers(0, 256, (1000, 6, 6, 3), np.uint8)
    model, data = AlexNet([Conv(1, 1)], image_size=4), (images, np.arange(1000) % 2)
    for ahead, words in [(False, "as on a CPU"), (True, "running ahead as on a GPU")]:
        with patch.object(loop.Loop, "advance", advance), patch.object(loop, "runs_ahead", lambda ahead=ahead: ahead):
            spent["besides"] = 0
            options = {"steps": steps + 1, "stop_at": steps, "batch_size": 8, "input": Input(resize=6, place="device")}
            fit(model, optax.sgd(0.01), data, out=out / words, **options)
        yield (
            f"The host's time a step besides dispatching, {words}",
            f"{spent['besides'] / steps * 1e6:.0f} µs",
            "100 µs",
        )


def waiting(out: Path) -> Rows:
    """`input_wait` beside the share of speed that a sleeping source has cost, in a run where it sleeps now and then."""
    images, delay, full = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8), [0.0], []
    slowness = [0, 0, 1.5, 1.5, 0, 0, 3, 3, 0, 0]  # in steps' times, for each row. Every second row is a transition

    def element(i: int) -> dict[str, Any]:
        if i == 0:  # once in each batch
            time.sleep(delay[0])
        return {"image": images[i], "label": i % 2}

    def switch(row: dict[str, Any]) -> None:
        delay[0] = slowness[row["step"] // 20 % len(slowness)] * 64 / (full or [row["images_per_second"]])[0]

    model, data = AlexNet("small", filters=(32, 64, 96, 96, 64), units=384), grain.MapDataset.range(64).map(element)
    options = {"steps": 201, "stop_at": 200, "batch_size": 64, "log_every": 20, "workers": 0, "callbacks": [switch]}
    for ahead, words in [(False, "as on a CPU"), (True, "running ahead")]:
        with patch.object(loop, "runs_ahead", lambda ahead=ahead: ahead):
            rows = read_metrics(fit(model, optax.sgd(0.01), data, out=out / words, **options))[1::2]
        # Of the first run only: a CPU that runs ahead pays for a second block of scratch, unless it is starved.
        full = full or [statistics.mean(row["images_per_second"] for row in rows[::2])]
        pairs = (f"{row['input_wait']:.0%} for {1 - row['images_per_second'] / full[0]:.0%}" for row in rows[1::2])
        yield f"`input_wait` for the speed lost to a sleeping source, {words}", ", ".join(pairs), "5 points apart"


def evaluation(out: Path) -> Rows:
    """The share of the quickstart's time that is not in steps, from its first evaluation to its last."""
    marks = []
    callbacks = [lambda row: "top1" in row and marks.append((row["step"], time.perf_counter()))]
    rows = read_metrics(
        train("quickstart", epochs=7, out=out, mesh={"cpu_devices": 1}, stop_at=400, callbacks=callbacks)
    )
    (first, start), (last, end) = marks[0], marks[-1]
    seconds = {row["step"]: row["seconds"] for row in rows if "seconds" in row}
    share = 1 - (seconds[last] - seconds[first]) / (end - start)
    yield "Evaluating at the default interval, in the quickstart", f"{share:.1%} of the time", "5%"


PARTS = {"help": help_seconds, "checkpoint": checkpoint, "host": host, "waiting": waiting, "evaluation": evaluation}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--write", action="store_true", help="put the rows into docs/performance.md")
    options, console.quiet = parser.parse_args(), True
    table = Table("performance.md", "overheads", ("What", "Measured"), f"On {machine()}:", options.write)
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            for what, result, target in PARTS[name](Path(scratch)):
                table.add(what, result)
                print(f"Target: {target or 'none'}")
