"""Batches on the mesh, from wherever they are quickest to get. Each is a function of (seed, step)."""

import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from alexnet_jax.console import progress
from alexnet_jax.data.loader import batch_indices, resident_images, training_batches
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import compiler_options
from alexnet_jax.parallel.sharded import Sharded
from alexnet_jax.training.job import Job, Phase
from alexnet_jax.training.step import CACHED

type Batch = tuple[jax.Array, jax.Array]  # inputs and labels
type Batches = Generator[Batch]
RESIDENT_BYTES = 400_000_000  # a set this small stays on each device


def own_rows(model: Sharded, batch: int) -> slice:
    """The examples of a global batch that this process's devices hold."""
    held = model.on(model.batch).addressable_devices_indices_map((batch,)).values()
    parts = [index[0].indices(batch) for index in held if index]
    return slice(min(start for start, _, _ in parts), max(stop for _, stop, _ in parts))


def place(model: Sharded, rows: np.ndarray, batch: int) -> jax.Array:
    """A global batch, from each process's own rows."""
    return jax.make_array_from_process_local_data(model.on(model.batch), rows, (batch, *rows.shape[1:]))


def stop_flag(model: Sharded, value: bool) -> jax.Array:
    """This process's `value`, on each of its own devices."""
    sharding = model.on(P(model.mesh.axis_names))
    return jax.make_array_from_callback((model.mesh.size,), sharding, lambda _: np.array([value]))


def feed(job: Job, phase: Phase, weights: Weights, start: int, check_stop: Callable[[], None]) -> Batches:
    if job.data is None:
        return noise(job)
    if phase.step.cached:
        return _drawn_from(job, _features(job, phase, weights, check_stop), start, job.model.batch)
    split, size = job.data.splits["train"], job.record.network.image_size
    images = resident_images(split, crop=job.config.input.crop, size=size, limit_bytes=RESIDENT_BYTES)
    if images is None:
        return _streamed(job, job.batch, start)
    table = _everywhere(job.model, images), _everywhere(job.model, split.labels)
    return _drawn_from(job, table, start, job.model.batch)


def noise(job: Job) -> Batches:
    rows, network = own_rows(job.model, job.batch), job.record.network
    examples = [np.random.default_rng([job.config.seed, i]) for i in range(job.batch)[rows]]
    images = np.stack([rng.integers(0, 256, network.nodes[0].input, np.uint8) for rng in examples])
    labels = np.array([rng.integers(network.classes) for rng in examples], np.int32)
    yield from itertools.repeat((place(job.model, images, job.batch), place(job.model, labels, job.batch)))


def _streamed(job: Job, batch: int, start: int) -> Batches:
    """Through grain. A thread sends each batch to the devices while the step before it runs."""
    assert job.data is not None
    config = job.config
    batches: Iterator[Any] = training_batches(
        job.data.splits["train"],
        crop=config.input.crop,
        size=job.record.network.image_size,
        seed=config.seed,
        batch_size=batch,
        start=start,
        rows=own_rows(job.model, batch),
        workers=config.workers,
    )

    def send() -> Batch:
        images, labels = next(batches)
        return place(job.model, images, batch), place(job.model, labels, batch)

    with closing(batches), ThreadPoolExecutor(1) as sender:  # type: ignore[type-var]
        coming = sender.submit(send)
        while True:
            ready, coming = coming, sender.submit(send)
            yield ready.result()


def _drawn_from(job: Job, table: Batch, start: int, spec: P) -> Batches:
    """From examples that every device holds, so that only their numbers travel."""
    model, rows = job.model, own_rows(job.model, job.batch)
    take = jax.jit(
        lambda table, numbers: tuple(column[numbers] for column in table),
        out_shardings=(model.on(spec), model.on(model.batch)),
    )
    for step in itertools.count(start):
        numbers = batch_indices(len(table[1]), seed=job.config.seed, step=step, batch_size=job.batch)
        yield take(table, place(model, numbers[rows].astype(np.int32), job.batch))


def _features(job: Job, phase: Phase, weights: Weights, check_stop: Callable[[], None]) -> Batch:
    """The frozen trunk's features of a few views of each image. With flips, each second view mirrors the first."""
    config, model, views = job.config, job.model, phase.stage.cached_views
    mirrored = config.augment.flip and views % 2 == 0
    step = replace(
        phase.step, cached=False, augmentation=replace(config.augment, flip=config.augment.flip and not mirrored)
    )
    count = job.record.examples * (views // 2 if mirrored else views)
    batch = job.batch * max(1, 128 // job.batch)  # large enough for the trunk's best speed

    @partial(jax.jit, out_shardings=model.on(P()), compiler_options=compiler_options(config.deterministic))
    def compute(weights: Weights, images: jax.Array, labels: jax.Array, seed: Any, first: Any, mirror: Any) -> Batch:
        training = Training(jax.random.key(seed), first + jnp.arange(batch), step.frozen)
        return step.features(weights, jnp.where(mirror, images[:, :, ::-1], images), training)[0].astype(CACHED), labels

    mirrors = (False, True) if mirrored else (False,)
    shape = job.record.network.trunk_nodes[-1].output
    table = np.empty((len(mirrors), count, *shape), CACHED), np.empty((len(mirrors), count), np.int32)
    with closing(_streamed(job, batch, 0)) as batches, progress("Computing features", count) as advance:
        for first, (images, labels) in zip(range(0, count, batch), batches, strict=False):
            check_stop()
            for mirror in mirrors:
                computed = compute(weights, images, labels, np.uint32(config.seed), first, mirror)
                for column, part in zip(table, computed, strict=True):
                    column[int(mirror), first : first + batch] = np.asarray(part)[: count - first]
            advance(batch)
    return _everywhere(model, table[0].reshape(-1, *shape)), _everywhere(model, table[1].ravel())


def _everywhere(model: Sharded, array: np.ndarray) -> jax.Array:
    return jax.make_array_from_process_local_data(model.on(P()), array)
