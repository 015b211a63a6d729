"""Rules that span a config's fields. Above all: every field takes effect, or is refused."""

from collections.abc import Iterator
from typing import Any

from alexnet_jax.config.fields import flag, flatten, override, parse
from alexnet_jax.config.schema import Config, Optimizer, Schedule, Stage, is_transformation
from alexnet_jax.errors import UserError

SCHEDULES_THAT_READ = {
    "milestones": ("steps",),
    "factor": ("steps", "plateau"),
    "patience": ("plateau",),
    "max_cuts": ("plateau",),
}


def validate(config: Config) -> Config:
    """The config, once every field has the right type and lies in its range."""
    config = parse(Config, config, "" if isinstance(config, Config | dict) else "The config")
    if not config.stages:
        raise UserError("The config has no stages. Give it at least Stage().")
    return config


def changed(config: Config, changes: dict[str, Any]) -> Config:
    """`override`, checked. Fields that the changes leave without effect return to their defaults.

    So `steps` replaces a config's epochs, `epochs` its steps, `init` its variant, and a schedule's kind its milestones.
    """
    before = flatten(config := validate(config))
    replaced: dict[str, Any] = {"steps": None} if "epochs" in changes else {}
    if changes.get("init") and isinstance(config.model.variant, str):
        replaced["model.variant"] = None
    after = validate(override(config, replaced | changes))
    fields, defaults, idle_before = flatten(after), _defaults(after), idle_fields(config)
    idle = [name for name in idle_fields(after) if name not in idle_before and name not in changes]
    left = [name for name in idle if fields[name] == before.get(name)]
    return override(after, {name: defaults[name] for name in left})


def refuse_idle_fields(config: Config) -> None:
    fields, defaults = flatten(config), _defaults(config)
    for name, reason in idle_fields(config).items():
        if fields[name] != defaults[name]:
            raise UserError(f"{flag(name)} would have no effect, since {reason}. Leave it out.")
    for name, value in fields.items():
        if name.endswith("schedule.kind") and value == "steps" and not fields[name.replace("kind", "milestones")]:
            raise UserError(f"{flag(name)} steps would never cut the rate. Add {flag(name[:-4] + 'milestones')}.")


def idle_fields(config: Config) -> dict[str, str]:
    """The fields that nothing reads, given the others, each with the reason."""
    names = flatten(config)
    return {name: why for part, why in _idle_parts(config) for name in names if f"{name}.".startswith(f"{part}.")}


def _idle_parts(config: Config) -> Iterator[tuple[str, str]]:
    if config.steps is not None:
        yield "epochs", "--steps sets the length"
    if config.init:
        yield "input.normalize", "--init brings its own preprocessing"
    if config.model.head == "linear":
        yield "model.units", "a linear head has no hidden layer"
    if config.loss is not None:
        yield from ((field, "the loss is your own") for field in ("label_smoothing", "class_shares"))
    if all(stage.crop for stage in config.stages):
        yield "input.crop", "every stage has its own"
    if not config.mesh.update_every_round:
        yield "mesh.round_rate", "there is no --mesh.update-every-round"
    if len(config.stages) == 1:
        yield "stages.0.share", "there is only one stage"
    yield "stages.0.carry_on", "no stage comes before the first"

    holders: dict[str, Config | Stage] = {"": config} | {f"stages.{i}.": s for i, s in enumerate(config.stages)}
    for prefix, holder in holders.items():
        if isinstance(holder.schedule, Schedule):
            for field, kinds in SCHEDULES_THAT_READ.items():
                if holder.schedule.kind not in kinds:
                    yield f"{prefix}schedule.{field}", f"the schedule is {holder.schedule.kind}"
        if isinstance(holder.optimizer, Optimizer) and not holder.optimizer.weight_decay:
            yield from ((f"{prefix}optimizer.{f}", "there is no weight decay") for f in ("decay_biases", "trunk_decay"))

    complete = "the optimizer has a learning rate of its own"
    rated = [stage for stage in config.stages if not is_transformation(stage.optimizer or config.optimizer)]
    for i, stage in enumerate(config.stages):
        if stage not in rated:
            yield from ((f"stages.{i}.{field}", complete) for field in ("rate", "schedule"))
        if i and stage.carry_on:
            fields = ("first_layer", "rate", "optimizer", "schedule", "cached_views")
            yield from ((f"stages.{i}.{field}", "the stage carries on the one before") for field in fields)
    if not rated:
        yield from ((field, complete) for field in ("learning_rate", "schedule"))
    elif all(stage.schedule for stage in rated):
        yield "schedule", "every stage has its own"
    if rated and not any(isinstance(stage.schedule or config.schedule, Schedule) for stage in rated):
        yield "learning_rate", "the schedule is your own, and gives the rate itself"
    if isinstance(config.optimizer, Optimizer) and all(stage.optimizer for stage in config.stages):
        yield "optimizer", "every stage has its own"


def _defaults(config: Config) -> dict[str, Any]:
    """The default of every field that `config` might have, by dotted name."""
    count = len(config.stages)
    bare, full = (Config(stages=(stage,) * count) for stage in (Stage(), Stage(1, "conv1", 1, Optimizer(), Schedule())))
    return flatten(full) | flatten(bare) | {"schedule": Schedule()}
