"""Run folders put together by hand, around tiny networks with random weights."""

import json

import numpy as np
from PIL import Image

from alexnet_jax.config import Config, Input, Model, Preprocessing
from alexnet_jax.data.dataset import open_dataset
from alexnet_jax.model.trained import Trained
from alexnet_jax.model.variants import build_network
from alexnet_jax.store.folder import METRICS, MODEL, RESULTS, Record, write_json, write_record
from alexnet_jax.weights.files import write_native

SIDE = 8
PREPROCESSING = Preprocessing(SIDE, SIDE, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


def write_images(root, classes, **counts):
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for name in classes:
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = random.integers(0, 128, 3) + random.integers(0, 128, (SIDE, SIDE, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{i}&<b>.bmp")
    return root


def write_log(folder, losses, top1s=()):
    """A row of each kind for each epoch of ten steps."""
    rows = [
        {"step": 10 * i, "epoch": i, "loss": loss, "images_per_second": 100 * i, "learning_rate": 0.1, "seconds": i}
        for i, loss in enumerate(losses, 1)
    ] + [
        {"step": 10 * i, "epoch": i, "split": "val", "top1": top1, "top5": 0.99, "eval_loss": 1.0}
        for i, top1 in enumerate(top1s, 1)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_run(
    folder, data, *, edit=lambda params: None, top1s=(0.25, 0.5), scores=None, val_fraction=None, config=None, **model
):
    """With `scores`, a finished run."""
    model = Model(
        "small", filters=(8,) * 5, kernels=(3,) * 5, image_size=SIDE, batch_norm=False, **{"units": 16} | model
    )
    fields = {"data": str(data), "input": Input(val_fraction=val_fraction), "steps": 30, "batch_size": 4}
    config = Config(model=model, **fields | (config or {}))
    dataset = None if data == "synthetic" else open_dataset(str(data), config.input, resize=SIDE)
    classes = dataset.classes if dataset else tuple(map(str, range(1000)))
    network, random = build_network(model, len(classes)), np.random.default_rng(1)

    def draw(name, shape):
        if name == "kernel":
            return (random.normal(size=shape) * np.sqrt(2 / np.prod(shape[:-1]))).astype(np.float32)
        return np.full(shape, name in ("scale", "var"), np.float32)

    rows = [row for row in network.nodes if row.parameters]
    params = {row.name: {name: draw(name, shape) for name, shape in row.parameters.items()} for row in rows}
    stats = {r.name: {n: draw(n, r.output) for n in ("mean", "var")} for r in rows if "scale" in r.parameters}
    edit(params)
    write_log(folder, [2.0, 1.0], top1s)
    write_record(folder, Record(config, network, classes, PREPROCESSING, 40, dataset.fingerprint if dataset else ""))
    write_native(Trained(network, params, stats, classes, PREPROCESSING), folder / MODEL)
    if scores is not None:
        write_json(folder / RESULTS, {"step": 30, "scores": scores})
    return folder
