"""Cross-validation of a first stage on cached features, for a set too small to hold out enough of every class.

Each fold repeats the stage from the run's first weights, with the stage's own compiled step. The later stages are
too slow to repeat, so the score is that of the frozen network.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from alexnet_jax.console import progress
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.copies import copy_groups
from alexnet_jax.data.order import Order
from alexnet_jax.inference.scores import Scores, log_probabilities, score_predictions
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import compiler_options, wait_on_cpu
from alexnet_jax.store.seen import read_seen
from alexnet_jax.training.features import Features
from alexnet_jax.training.job import Job
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import PlannedStage
from alexnet_jax.training.step import RATES, State

FOLDS = 5
ENOUGH_HELD_OUT = 10  # images of every class, which make cross-validation needless
MOST_IMAGES = 5_000
CHECK_EVERY = 16  # steps, between asking whether any process must stop


def needs_folds(data: Dataset) -> bool:
    held_out = [min(counts) for name, counts in data.counts().items() if name != "train"]
    return max(held_out, default=0) < ENOUGH_HELD_OUT and len(data.splits["train"]) <= MOST_IMAGES


def deal(labels: np.ndarray, copies: list[list[int]], seen: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image's fold, and whether it is scored. Every class is spread evenly, and copies share a fold.

    One image of each group of copies is scored, unless the group has two labels or the first weights have `seen` it.
    """
    first, scored = np.arange(len(labels)), ~seen
    for group in copies:
        first[group], scored[group] = group[0], False
        scored[group[0]] = len(set(labels[group])) == 1 and not seen[group].any()
    distinct = np.random.default_rng(seed).permutation(np.unique(first))
    folds = np.empty(len(labels), int)
    folds[distinct[np.argsort(labels[distinct], kind="stable")]] = np.arange(len(distinct)) % FOLDS
    return folds[first], scored


def cross_validate(
    job: Job, stage: PlannedStage, step: Callable[..., Any], start: State, features: Features, stops: Stops
) -> Scores | None:
    """The scores of the training images, each by a head that did not train on it. None if none can be scored so."""
    assert job.data is not None
    config, sharded, split = job.config, stage.step.sharded, job.data.splits["train"]
    copies = [[index for _, index in group] for group in copy_groups({"train": split})]
    seen = np.isin(split.digests, read_seen(config.init).get("train", []) if config.init else [])
    folds, scored = deal(split.labels, copies, seen, config.input.split_seed)
    if not (scored.any() and folds.any()):
        return None
    blank = jax.tree.map(sharded.replicate, stage.step.blank_tally())
    copy = jax.jit(partial(jax.tree.map, jnp.copy), out_shardings=sharded.shardings(stage.step.state_shapes))

    def trained(rows: np.ndarray, advance: Callable[[int], None]) -> Weights:
        state, batches = copy(start), features.batches(Order(len(rows), job.batch, config.seed, 1), 0, rows)
        for number, coming in zip(stage.steps, batches, strict=False):
            if number % RATES == 0:
                controls = stage.step.controls(config.seed, stage.rates(number + np.arange(RATES)))
            if number % CHECK_EVERY == 0:
                stops.check()
            state, _ = wait_on_cpu(step(state, blank, coming.result(), controls))
            advance(1)
        return state.average or state.weights

    @partial(jax.jit, out_shardings=sharded.on(P()), compiler_options=compiler_options(config.deterministic))
    def predict(weights: Weights, table: jax.Array, rows: jax.Array) -> jax.Array:
        logits, _ = sharded.apply(weights, table[rows].astype(job.precision), after=stage.step.trunk_end)
        return log_probabilities(logits, sharded.network)

    def predictions(advance: Callable[[int], None]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first_rows = np.unique(features.images, return_index=True)[1]
        for fold in np.unique(folds[scored]):
            weights = trained(np.flatnonzero(folds[features.images] != fold), advance)
            images = np.flatnonzero(scored & (folds == fold))
            for part in np.split(images, range(job.batch, len(images), job.batch)):
                rows = sharded.replicate(np.resize(first_rows[part], job.batch))
                log_probs = predict(weights, features.table["image"], rows)
                yield np.asarray(log_probs), np.pad(split.labels[part], (0, job.batch - len(part)), constant_values=-1)

    with progress("Cross-validating", len(np.unique(folds[scored])) * len(stage.steps)) as advance:
        return score_predictions(predictions(advance), job.record.classes)
