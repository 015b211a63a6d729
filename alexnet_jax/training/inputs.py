"""What each stage trains on: the run's images, a frozen trunk's features of them, or noise."""

import itertools
import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from alexnet_jax.console import note, progress
from alexnet_jax.data.order import Order
from alexnet_jax.feed.place import choose_place, resident_bytes
from alexnet_jax.feed.training import Feed
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import compiler_options
from alexnet_jax.parallel.sharded import Sharded
from alexnet_jax.training.job import Job
from alexnet_jax.training.losses import Batch
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import PlannedStage
from alexnet_jax.training.step import Cut

type Batches = Generator[Future[Any]]  # each step's inputs, which are done once they are on the devices
CACHED = jnp.bfloat16  # the type in which a frozen trunk's features are kept
TABLE_STEPS = 256  # whose examples are sent at once


@dataclass(frozen=True)
class Features:
    """A frozen trunk's features of a few views of each image. Every device holds them, so only rows' numbers travel."""

    sharded: Sharded
    table: dict[str, jax.Array]  # a batch, with a row for each view
    images: np.ndarray  # each row's image

    def batches(self, order: Order, first: int, rows: np.ndarray) -> Batches:
        """The inputs from step `first` on, drawn from these rows."""
        for base in itertools.count(first - first % TABLE_STEPS, TABLE_STEPS):
            drawn = everywhere(self.sharded, np.int32(rows[order.examples(range(base, base + TABLE_STEPS))[0]]))
            yield from itertools.repeat(_done((self.table, drawn)), base + TABLE_STEPS - max(base, first))


@dataclass(frozen=True)
class Inputs:
    shapes: Any  # of one step's, with their shardings. The step can be compiled before anything is loaded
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
    """One batch of it, for ever."""
    sharded, network = job.sharded, stage.step.sharded.network

    def rows(key: str, index: tuple[slice, ...]) -> np.ndarray:
        examples = [np.random.default_rng([job.config.seed, i]) for i in range(job.batch)[index[0]]]
        images = np.stack([rng.integers(0, 256, network.nodes[0].input, np.uint8) for rng in examples])
        return images if key == "image" else np.array([rng.integers(network.classes) for rng in examples], np.int32)

    def start(_: int) -> Batches:
        batch = {k: jax.make_array_from_callback(x.shape, x.sharding, partial(rows, k)) for k, x in shapes.items()}
        yield from itertools.repeat(_done(batch))

    array = partial(jax.ShapeDtypeStruct, sharding=sharded.on(sharded.batch))
    shapes = {"image": array((job.batch, *network.nodes[0].input), np.uint8), "label": array((job.batch,), np.int32)}
    return Inputs(shapes, lambda batch, _: batch, start)


def _features(job: Job, stage: PlannedStage, weights: Weights, stops: Stops) -> Inputs:
    assert job.data is not None
    config, sharded, crop = job.config, stage.step.sharded, stage.crop
    count = job.record.examples * stage.cached_views
    mirrors = (False, True) if config.augment.flip and stage.cached_views % 2 == 0 else (False,)
    augmentation = replace(config.augment, flip=config.augment.flip and len(mirrors) == 1)
    step, size = replace(stage.step, cached=False, augmentation=augmentation), job.batch * max(1, 128 // job.batch)
    # One stripe, so that the first draws are whole epochs.
    split, sharding = job.data.splits["train"], sharded.on(sharded.batch)
    feed = Feed(split, sharding, batch=size, seed=config.seed, stripes=1, place="host", workers=config.workers)

    @partial(jax.jit, out_shardings=sharded.on(P()), compiler_options=compiler_options(config.deterministic))
    def compute(weights: Weights, inputs: Any, seed: Any, number: Any, mirror: Any) -> Batch:
        batch = feed.cut(crop, inputs, number)
        batch["image"] = jnp.where(mirror, batch["image"][:, :, ::-1], batch["image"])
        training = Training(jax.random.key(seed), number * size + jnp.arange(size), step.frozen)
        maps, _ = sharded.apply(weights, step.prepare(batch, training)["image"], training, until=step.edge)
        return batch | {"image": maps.astype(CACHED)}

    traced = compute.trace(weights, feed.shapes(crop), np.uint32(0), np.int32(0), np.False_)
    columns = {key: ((count, *x.shape[1:]), x.dtype) for key, x in traced.out_info.items()}

    @cache
    def features() -> Features:
        program, drawn = stops.compiled(traced), count // len(mirrors)
        host = {key: np.empty(*column) for key, column in columns.items()}
        with closing(feed), progress("Computing features", drawn) as advance:
            for number, coming in zip(range(math.ceil(drawn / size)), feed.batches(crop, 0), strict=False):
                stops.check()
                rows = min(size, drawn - number * size)
                for mirror in mirrors:
                    batch = program(weights, coming.result(), np.uint32(config.seed), np.int32(number), np.bool(mirror))
                    for key, column in host.items():
                        column[mirror * drawn + number * size :][:rows] = np.asarray(batch[key])[:rows]
                advance(rows)
        images = Order(len(split), size, config.seed, 1).examples(range(math.ceil(drawn / size)))[0].ravel()[:drawn]
        table = {key: everywhere(sharded, column) for key, column in host.items()}
        return Features(sharded, table, np.tile(images, len(mirrors)))

    def start(first: int) -> Batches:
        return features().batches(Order(count, job.batch, config.seed, 1), first, np.arange(count))

    def cut(inputs: Any, step: jax.Array) -> Batch:
        table, rows = inputs
        return jax.lax.with_sharding_constraint({k: x[rows[step % TABLE_STEPS]] for k, x in table.items()}, sharding)

    array = partial(jax.ShapeDtypeStruct, sharding=sharded.on(P()))
    shapes = {key: array(*column) for key, column in columns.items()}, array((TABLE_STEPS, job.batch), np.int32)
    return Inputs(shapes, cut, start, features)


def everywhere(sharded: Sharded, array: Any) -> jax.Array:
    """On every device, from a copy that every process has."""
    return jax.make_array_from_process_local_data(sharded.on(P()), np.asarray(array))


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
