"""Scoring weights where they are, on the training mesh."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import P

from alexnet_jax.data.loader import evaluation_batches
from alexnet_jax.inference.scores import Scores, averaged_over_crops, score
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import compiler_options, paced
from alexnet_jax.training.feed import own_rows, place
from alexnet_jax.training.job import Job
from alexnet_jax.training.step import Step


class Validator:
    def __init__(self, job: Job, check_stop: Callable[[], None]) -> None:
        self.job, self.check_stop = job, check_stop
        self.splits = {name: split for name, split in (job.data.splits if job.data else {}).items() if name != "train"}
        self.watched = next((name for name in ("val", "test") if name in self.splits), None)
        model = job.model
        prepare = Step(model, job.record.preprocessing, precision=job.precision).prepare

        def logits(weights: Weights, crops: jax.Array) -> jax.Array:
            return model.apply(weights, prepare(crops, None))[0]

        self.logits = jax.jit(
            logits, out_shardings=model.on(P()), compiler_options=compiler_options(job.config.deterministic)
        )

    def __call__(self, weights: Weights, name: str, ten_crop: bool = False) -> Scores:
        job, split, devices = self.job, self.splits[name], self.job.model.mesh.size
        fits = 4 * job.batch // (devices * job.config.accumulate)  # inference keeps nothing for a backward pass
        batch = devices * min(128, fits, math.ceil(max(map(len, self.splits.values())) / devices))
        rows = own_rows(job.model, batch)

        def views() -> Iterator[np.ndarray]:
            for views, _ in evaluation_batches(split, batch_size=batch, rows=rows, workers=job.config.workers):
                self.check_stop()
                yield views

        def logits(crops: np.ndarray) -> jax.Array:
            return paced(self.logits(weights, place(job.model, crops, batch)))

        chances = averaged_over_crops(logits, job.record.network, views(), ten_crop)[: len(split)]
        return score(chances, split.labels, job.record.classes, len(split.skipped))
