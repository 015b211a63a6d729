"""Scoring weights where they are, on the training mesh."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from alexnet_jax.feed.place import choose_views_place
from alexnet_jax.feed.views import Views
from alexnet_jax.inference.forward import Forward
from alexnet_jax.inference.scores import Scores, score_predictions
from alexnet_jax.model.trained import Weights
from alexnet_jax.training.job import Job
from alexnet_jax.training.signals import Stops, compiling

CPU_BATCH = 128  # on each device: a larger one is no quicker there
CHECK_EVERY = 8  # batches, between asking whether any process must stop


class Validator:
    def __init__(self, job: Job, stops: Stops) -> None:
        self.job, self.stops = job, stops
        self.splits = {name: split for name, split in (job.data.splits if job.data else {}).items() if name != "train"}
        self.watched = next((name for name in ("val", "test") if name in self.splits), None)
        self.forward = Forward(job.sharded, job.record.preprocessing, job.precision, job.config.deterministic)
        self.sharding, devices = job.sharded.on(job.sharded.batch), job.sharded.mesh.size
        fits = 4 * job.batch // (devices * job.config.accumulate)  # inference keeps nothing for a backward pass
        most = CPU_BATCH if jax.default_backend() == "cpu" else 8 * CPU_BATCH
        self.batch = devices * min(most, fits, math.ceil(max(map(len, self.splits.values()), default=1) / devices))
        self.views: dict[str, Views] = {}
        self.promised_bytes = 0  # of each device, to training images that are yet to be loaded
        self.compiling: Future[Any] | None = None

    def compile(self, weights: Weights) -> None:
        """Starts compiling the forward pass in the background."""
        if self.splits and not self.compiling:
            side = self.job.record.preprocessing.resize
            views = jax.ShapeDtypeStruct((self.batch, side, side, 3), np.uint8, sharding=self.sharding)
            self.compiling = compiling(self.forward.trace(weights, views))

    def __call__(self, weights: Weights, name: str, ten_crop: bool = False) -> Scores:
        config, record, split = self.job.config, self.job.record, self.splits[name]
        self.compile(weights)
        assert self.compiling
        self.stops.result(self.compiling)
        if name not in self.views:
            requested = config.input.place if name == self.watched else "host"  # the other split is scored once
            reserved = self.job.plan.cost.reserved_bytes + self.promised_bytes
            place = choose_views_place(requested, split, self.sharding, reserved_bytes=reserved)
            self.views[name] = Views(split, self.sharding, batch=self.batch, place=place, workers=config.workers)

        def predictions() -> Iterator[tuple[jax.Array, jax.Array]]:
            for number, (views, labels) in enumerate(self.views[name]):
                if self.stops.alone or number % CHECK_EVERY == 0:
                    self.stops.check()
                yield self.forward(weights, views, ten_crop), labels

        return score_predictions(predictions(), record.classes, len(split.skipped))

    def close(self) -> None:
        for views in self.views.values():
            views.close()
