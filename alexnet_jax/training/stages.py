"""A config's stages, each with its place in the run, its compiled-in settings and its learning rates."""

import inspect
import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from alexnet_jax.config import Config, Optimizer, Schedule, Stage
from alexnet_jax.config.schema import is_transformation
from alexnet_jax.data.crops import Crop
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import Network
from alexnet_jax.training.job import Job
from alexnet_jax.training.losses import cross_entropy, logit_offsets
from alexnet_jax.training.optimizers import batch_scaling, optimizer_factory
from alexnet_jax.training.schedules import make_schedule
from alexnet_jax.training.step import Step

DIVERGED = 100  # times the loss at chance. Adam's steps are bounded, so its loss can explode and stay finite
FEATURE_BYTES = 2.5e9  # past this, a frozen trunk runs in every step instead of being cached


@dataclass(frozen=True)
class PlannedStage:
    steps: range
    span: range  # the steps that its optimizer and schedule last for: more than its own, where stages carry on
    crop: Crop
    cached_views: int
    step: Step
    schedule: Any  # a config's, the user's own, or None if the optimizer has its own learning rate
    peak_rate: float

    @property
    def watches_plateaus(self) -> bool:
        return isinstance(self.schedule, Schedule) and self.schedule.kind == "plateau"

    def rates(self, steps: np.ndarray, plateau_cuts: int = 0) -> np.ndarray:
        """The learning rates of these steps of the run."""
        if (schedule := self.schedule) is None:
            return np.ones(len(steps), np.float32)
        if isinstance(schedule, Schedule):
            schedule = make_schedule(schedule, len(self.span), plateau_cuts)
        within = np.int32((steps - self.span.start).clip(0, len(self.span)))
        return np.float32(self.peak_rate * np.asarray(jax.jit(jax.vmap(schedule))(within)))


def stage_ends(config: Config, steps: int) -> tuple[int, ...]:
    shares = list(itertools.accumulate(stage.share for stage in config.stages))
    return tuple(round(steps * share / shares[-1]) for share in shares)


def plan_stages(job: Job) -> list[PlannedStage]:
    stages, edges = job.config.stages, (0, *job.record.resolved.stage_ends)
    fresh = [i for i, stage in enumerate(stages) if not (i and stage.carry_on)]
    return [
        _planned(job, stages[first], stages[i], range(*edges[i : i + 2]), range(edges[first], edges[last]))
        for first, last in itertools.pairwise([*fresh, len(stages)])
        for i in range(first, last)
    ]


def _planned(job: Job, stage: Stage, own: Stage, steps: range, span: range) -> PlannedStage:
    """Plans the stage `own`. If it carries on, `stage` is the earlier one that gives all but its crops."""
    config, record, network = job.config, job.record, stage_network(job.record.network, own.image_size)
    optimizer, schedule = stage.optimizer or config.optimizer, stage.schedule or config.schedule
    scaled = config.learning_rate * batch_scaling(optimizer, job.batch / config.reference_batch)
    rate = scaled if isinstance(schedule, Schedule) else 1.0  # an optax schedule gives the rate itself
    rounds = job.sharded.layout.model
    round_rate = config.mesh.round_rate / rate if config.mesh.round_rate else batch_scaling(optimizer, 1 / rounds)
    feature_bytes = 2 * stage.cached_views * record.examples * math.prod(network.trunk_nodes[-1].output)
    cached = job.data is not None and 0 < feature_bytes <= FEATURE_BYTES
    offsets = logit_offsets(job.data.counts()["train"]) if job.data and config.class_shares == "equal" else None
    step = Step(
        replace(job.sharded, network=network),
        record.preprocessing,
        optimizer_factory(optimizer, network),
        loss=config.loss
        or partial(cross_entropy, kind=network.loss, smoothing=config.label_smoothing, offsets=offsets),
        transform=config.transform,
        precision=job.precision,
        augmentation=config.augment,
        pca=job.data.pca if job.data else None,
        average=config.average,
        accumulate=config.accumulate,
        frozen=frozen_layers(stage, network),
        cached=cached,
        round_rate=round_rate if config.mesh.update_every_round else None,
        loss_limit=math.inf if config.loss else DIVERGED * math.log(network.classes),
        deterministic=config.deterministic,
    )
    resize = round(record.preprocessing.resize * network.image_size / record.network.image_size)
    crop = Crop(own.crop or config.input.crop, network.image_size, resize)
    own_rate = is_transformation(optimizer)
    return PlannedStage(steps, span, crop, stage.cached_views, step, None if own_rate else schedule, rate * stage.rate)


def check_stages(config: Config, network: Network) -> None:
    """Refuses what cannot be planned, before any data is packed."""
    for stage in config.stages:
        frozen_layers(stage, stage_network(network, stage.image_size))
        if stage.cached_views and config.transform:
            raise UserError("A stage with cached views trains on features, so a transform would see no images.")
        if config.mesh.update_every_round and not isinstance(stage.optimizer or config.optimizer, Optimizer):
            raise UserError("--mesh.update-every-round updates the head alone, so it needs a built-in optimizer.")
    if config.mesh.update_every_round and config.accumulate > 1:
        raise UserError("--mesh.update-every-round cannot be combined with --accumulate. Leave out one of them.")


def check_functions(config: Config) -> None:
    """Refuses a user's function that could not be called as a step calls it."""
    loss = getattr(config.loss, "func", config.loss)  # of a partial
    if loss and loss is getattr(optax.losses, getattr(loss, "__name__", ""), None):
        raise UserError(
            "optax's losses take labels, not the batch. Give `lambda logits, batch: its_loss(logits, batch['label'])`."
        )
    calls = [("loss", config.loss, ("logits", "batch")), ("transform", config.transform, ("batch", "key"))]
    for name, function, arguments in [*calls, *(("callback", callback, ("row",)) for callback in config.callbacks)]:
        try:
            if function:
                inspect.signature(function, follow_wrapped=False).bind(*arguments)
        except ValueError:
            pass  # a built-in that has no signature
        except TypeError as error:
            raise UserError(f"It must be possible to call {name}({', '.join(arguments)}), but: {error}.") from error


def stage_network(network: Network, image_size: int | None) -> Network:
    resized = replace(network, image_size=image_size) if image_size else network
    if [node.parameters for node in resized.nodes] != [node.parameters for node in network.nodes]:
        raise UserError(
            f"A stage's images of {image_size} pixels would change the size of the dense layers. "
            f"Add --model.average-to {network.trunk_nodes[-1].output[0]}."
        )
    return resized


def frozen_layers(stage: Stage, network: Network) -> frozenset[str]:
    """The convolutions and dense layers before the stage's first, each with the rest of its block."""
    blocks = [node.name for node in network.nodes if node.multiplications]
    convolutions = sum(node.multiplications > 0 for node in network.trunk_nodes)
    choices = {"head": convolutions} | {name: index for index, name in enumerate(blocks)}
    if stage.first_layer not in choices:
        raise UserError(f"A stage's first layer is {stage.first_layer}, but must be one of: {', '.join(choices)}.")
    if stage.cached_views and choices[stage.first_layer] < convolutions:
        raise UserError(f"A stage that trains {stage.first_layer} cannot cache features. Set its cached views to 0.")
    before = blocks[: choices[stage.first_layer]]
    return frozenset(node.name for node in network.nodes if before and node.block in ("input", *before))
