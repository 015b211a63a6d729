"""A frozen trunk's features of a few views of each image, computed once for a stage that trains only the head."""

import itertools
import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from alexnet_jax.config import Augment
from alexnet_jax.console import progress
from alexnet_jax.data.order import Order
from alexnet_jax.data.pack import Split
from alexnet_jax.feed.training import Batches, Feed, finished
from alexnet_jax.model.layers import Dropout
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.ops.backend import compiler_options
from alexnet_jax.parallel.sharded import Sharded
from alexnet_jax.store.features import FeatureCache
from alexnet_jax.training.job import Job
from alexnet_jax.training.losses import Batch
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import PlannedStage

CACHED = jnp.bfloat16  # the type in which features are kept
TABLE_STEPS = 256  # steps whose row numbers are sent at once


@dataclass(frozen=True)
class Features:
    """Every device holds the whole table, so a step is sent only the numbers of its rows."""

    sharded: Sharded
    table: dict[str, jax.Array]  # a batch, with a row for each view
    images: np.ndarray  # each row's image

    def batches(self, order: Order, first: int, rows: np.ndarray) -> Batches:
        """The inputs from step `first` on, drawn from these rows."""
        for base in itertools.count(first - first % TABLE_STEPS, TABLE_STEPS):
            drawn = self.sharded.replicate(np.int32(rows[order.examples(range(base, base + TABLE_STEPS))[0]]))
            yield from itertools.repeat(finished((self.table, drawn)), base + TABLE_STEPS - max(base, first))


class FrozenTrunk:
    """With flips and an even number of views, each crop gives two: itself and its mirror image."""

    def __init__(self, job: Job, stage: PlannedStage, weights: Weights, stops: Stops) -> None:
        assert job.data is not None
        self.job, self.data, self.stage, self.weights, self.stops = job, job.data, stage, weights, stops
        config, sharded = job.config, stage.step.sharded
        self.split, self.rows = job.data.splits["train"], job.record.examples * stage.cached_views
        self.mirrors = (False, True) if config.augment.flip and stage.cached_views % 2 == 0 else (False,)
        self.augmentation = replace(config.augment, flip=config.augment.flip and len(self.mirrors) == 1)
        self.batch = size = job.batch * max(1, 128 // job.batch)
        step, feed = replace(stage.step, cached=False, augmentation=self.augmentation), self._feed(self.split)

        @partial(jax.jit, out_shardings=sharded.on(P()), compiler_options=compiler_options(config.deterministic))
        def compute(weights: Weights, inputs: Any, seed: Any, number: Any, mirror: Any) -> Batch:
            batch = feed.cut(stage.crop, inputs, number)
            batch["image"] = jnp.where(mirror, batch["image"][:, :, ::-1], batch["image"])
            training = Training(jax.random.key(seed), number * size + jnp.arange(size), step.frozen)
            maps, _ = sharded.apply(weights, step.prepare(batch, training)["image"], training, until=step.trunk_end)
            return batch | {"image": maps.astype(CACHED)}

        self.traced = compute.trace(weights, feed.shapes(stage.crop), np.uint32(0), np.int32(0), np.False_)

    def features(self) -> Features:
        sharded, crops = self.stage.step.sharded, self.rows // len(self.mirrors)
        images = self._images(self.split, crops)
        if cache := self._cache():
            model = Trained(sharded.network, *self.weights, (), self.job.record.preprocessing)
            rounding = self.job.precision, sharded.layout, self.batch, self.job.config.deterministic
            settings = self.stage.crop, self.mirrors, rounding
            maps = cache.get(self.split.rows, model, settings, self._by_image).view(CACHED)[images].swapaxes(0, 1)
            columns = {"image": maps, "label": np.tile(self.split.labels[images], (len(self.mirrors), 1))}
        else:
            columns = self._computed(self.split, crops)
        table = {key: sharded.replicate(x.reshape(self.rows, *x.shape[2:])) for key, x in columns.items()}
        return Features(sharded, table, np.tile(images, len(self.mirrors)))

    def _cache(self) -> FeatureCache | None:
        """Only for views that involve no chance, and for one process: others may not see the same cache."""
        network, stage = self.stage.step.sharded.network, self.stage
        one_central_crop = stage.crop.kind == "center" and stage.cached_views == len(self.mirrors)
        random = self.augmentation != Augment(flip=False) or any(isinstance(x, Dropout) for x in network.trunk)
        if random or not one_central_crop or jax.process_count() > 1:
            return None
        return FeatureCache.of(self.data, "training", network, 2 * self.rows * math.prod(network.head_nodes[0].input))

    def _by_image(self, indices: np.ndarray) -> np.ndarray:
        """(images, mirrors, ...), as the bits of bfloat16, which NumPy's files do not know."""
        split = self.split.subset(indices)
        maps = self._computed(split, len(split))["image"].swapaxes(0, 1)
        return maps[np.argsort(self._images(split, len(split)))].view(np.uint16)

    def _computed(self, split: Split, crops: int) -> dict[str, np.ndarray]:
        """The columns (mirrors, crops, ...) for the first so many crops that a feed of the split gives."""
        program, seed = self.stops.compiled(self.traced), np.uint32(self.job.config.seed)
        shapes = self.traced.out_info
        columns = {key: np.empty((len(self.mirrors), crops, *x.shape[1:]), x.dtype) for key, x in shapes.items()}
        with closing(self._feed(split)) as feed, progress("Computing features", crops) as advance:
            for start, coming in zip(range(0, crops, self.batch), feed.batches(self.stage.crop, 0), strict=False):
                self.stops.check()
                count = min(self.batch, crops - start)
                for mirror in self.mirrors:
                    batch = program(self.weights, coming.result(), seed, np.int32(start // self.batch), np.bool(mirror))
                    for key, column in columns.items():
                        column[int(mirror), start : start + count] = np.asarray(batch[key])[:count]
                advance(count)
        return columns

    def _feed(self, split: Split) -> Feed:
        """With one stripe, so that its first crops are whole epochs."""
        config, sharded = self.job.config, self.stage.step.sharded
        sharding = sharded.on(sharded.batch)
        return Feed(
            split, sharding, batch=self.batch, seed=config.seed, stripes=1, place="host", workers=config.workers
        )

    def _images(self, split: Split, crops: int) -> np.ndarray:
        """The image of each of that feed's first crops."""
        order = Order(len(split), self.batch, self.job.config.seed, 1)
        return order.examples(range(math.ceil(crops / self.batch)))[0].ravel()[:crops]
