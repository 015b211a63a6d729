"""A run that takes a moment: its config (this file is one), its data, and ways to start it and read it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from alexnet_jax.config import Augment, Config, Input, Model, Optimizer, Schedule

TINY = Config(
    name="tiny",
    model=Model("small", filters=(4, 4, 4, 4, 8), kernels=(3, 3, 1, 1, 1), units=16, image_size=8),
    input=Input(resize=10),
    augment=Augment(translate=1),
    steps=40,
    reference_batch=8,
    learning_rate=0.03,
    optimizer=Optimizer("nesterov"),
    schedule=Schedule("cosine", warmup=0.1),
    fake_devices=1,
    log_every=1,
    eval_every=10,
    checkpoint_every=10,
)
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def get_config():
    return TINY


def write_colours(folder, each, seed=0, colours=COLOURS, noise=40):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for i in range(each):
            pixels = rng.normal(colour, noise, (10, 12, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{i}.png")


def rows(run, key="loss"):
    lines = (run / "metrics.jsonl").read_text().splitlines(True)
    return [row for row in (json.loads(line) for line in lines if line.endswith("\n")) if key in row]


def losses(run):
    return [row["loss"] for row in rows(run)]


def assert_same_run(run, expected):
    """Bit for bit, and each step logged once."""
    for key in ("loss", "top1"):
        assert [(r["step"], r[key]) for r in rows(run, key)] == [(r["step"], r[key]) for r in rows(expected, key)]
    np.testing.assert_equal(load_file(run / "model.safetensors"), load_file(expected / "model.safetensors"))


def start(data, out, *flags, **options):
    """The real command, in a process group of its own."""
    command = [sys.executable, "-m", "alexnet_jax", "train", "--config", __file__, "--data", data, "--out", out]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True} | options
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}  # config files import from the tests
    return subprocess.Popen([*command, *map(str, flags)], env=environment, **options)


def finish(process, seconds=120):
    try:
        return process.communicate(timeout=seconds)[1]
    finally:
        process.kill()


def run_command(data, out, *flags, seconds=120):
    process = start(data, out, *flags)
    errors = finish(process, seconds)
    assert process.returncode == 0, errors
    return errors


def wait_for_step(process, run, step):
    deadline = time.monotonic() + 120
    while not ((run / "metrics.jsonl").exists() and len(rows(run)) >= step):
        assert process.poll() is None and time.monotonic() < deadline, finish(process, 1)
        time.sleep(0.01)
