"""What each stage trains on: the run's images, a frozen trunk's features of them, or noise."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import P

from alexnet_jax.console import note
from alexnet_jax.data.order import Order
from alexnet_jax.feed.place import choose_place, resident_bytes
from alexnet_jax.feed.training import Batches, Feed, finished
from alexnet_jax.model.trained import Weights
from alexnet_jax.training.features import TABLE_STEPS, Features, FrozenTrunk
from alexnet_jax.training.job import Job
from alexnet_jax.training.losses import Batch
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import PlannedStage
from alexnet_jax.training.step import Cut


@dataclass(frozen=True)
class Inputs:
    shapes: Any  # of a step's inputs, with their shardings. The step can be compiled before anything is loaded
    cut: Cut
    start: Callable[[int], Batches]  # loads what stays on the devices, and gives the inputs from that step on
    features: Callable[[], Features] | None = None  # of a stage on cached features. They are computed once


def open_feed(job: Job, stages: list[PlannedStage]) -> tuple[Feed | None, int]:
    """The run's images, for the stages that read them in every step, and the bytes they will take of each device."""
    crops = [stage.crop for stage in stages if not stage.step.cached]
    if job.data is None or not crops:
        return None, 0
    config, split, stripes = job.config, job.data.splits["train"], job.record.resolved.stripes
    sharding, reserved = job.sharded.on(job.sharded.batch), job.plan.cost.reserved_bytes
    place = choose_place(config.input.place, split, sharding, stripes=stripes, reserved_bytes=reserved, crops=crops)
    size = resident_bytes(split, sharding, stripes=stripes) if place == "device" else 0
    where = f"stay on the devices, {math.ceil(size / 1e6):,} MB on each" if size else "stream from the host"
    note(f"Input: the training images {where}.")
    options: dict[str, Any] = {"batch": job.batch, "seed": config.seed, "stripes": stripes, "workers": config.workers}
    return Feed(split, sharding, place=place, **options), size


def stage_inputs(job: Job, stage: PlannedStage, feed: Feed | None, weights: Weights, stops: Stops) -> Inputs:
    if stage.step.cached:
        return _features(job, stage, weights, stops)
    if feed is None:
        return noise(job, stage)

    def start(step: int) -> Batches:
        feed.load(stops.check)
        return feed.batches(stage.crop, step)

    return Inputs(feed.shapes(stage.crop), partial(feed.cut, stage.crop), start)


def noise(job: Job, stage: PlannedStage) -> Inputs:
    """The same batch of random images and labels at every step."""
    sharded, network = job.sharded, stage.step.sharded.network

    def rows(key: str, index: tuple[slice, ...]) -> np.ndarray:
        examples = [np.random.default_rng([job.config.seed, i]) for i in range(job.batch)[index[0]]]
        images = np.stack([rng.integers(0, 256, network.nodes[0].input, np.uint8) for rng in examples])
        return images if key == "image" else np.array([rng.integers(network.classes) for rng in examples], np.int32)

    def start(_: int) -> Batches:
        batch = {k: jax.make_array_from_callback(x.shape, x.sharding, partial(rows, k)) for k, x in shapes.items()}
        yield from itertools.repeat(finished(batch))

    array = partial(jax.ShapeDtypeStruct, sharding=sharded.on(sharded.batch))
    shapes = {"image": array((job.batch, *network.nodes[0].input), np.uint8), "label": array((job.batch,), np.int32)}
    return Inputs(shapes, lambda batch, _: batch, start)


def _features(job: Job, stage: PlannedStage, weights: Weights, stops: Stops) -> Inputs:
    trunk = FrozenTrunk(job, stage, weights, stops)
    sharded, features = stage.step.sharded, cache(trunk.features)

    def start(first: int) -> Batches:
        return features().batches(Order(trunk.rows, job.batch, job.config.seed, 1), first, np.arange(trunk.rows))

    def cut(inputs: Any, step: jax.Array) -> Batch:
        table, rows = inputs
        batch = {key: column[rows[step % TABLE_STEPS]] for key, column in table.items()}
        return jax.lax.with_sharding_constraint(batch, sharded.on(sharded.batch))

    array = partial(jax.ShapeDtypeStruct, sharding=sharded.on(P()))
    table = {key: array((trunk.rows, *x.shape[1:]), x.dtype) for key, x in trunk.traced.out_info.items()}
    return Inputs((table, array((TABLE_STEPS, job.batch), np.int32)), cut, start, features)
