"""Everything that describes a run, as frozen dataclasses. Each field is a command-line flag, and a keyword of `fit`."""

from alexnet_jax.config.checks import changed, idle_fields, refuse_idle_fields, validate
from alexnet_jax.config.fields import flag, flatten, override, own_objects, parse, to_json
from alexnet_jax.config.loading import CONFIGS, load_config
from alexnet_jax.config.schema import (
    TORCHVISION_PREPROCESSING,
    Augment,
    Colour,
    Config,
    Input,
    Mesh,
    Model,
    Optimizer,
    Preprocessing,
    Schedule,
    Stage,
)

__all__ = [
    "CONFIGS",
    "TORCHVISION_PREPROCESSING",
    "Augment",
    "Colour",
    "Config",
    "Input",
    "Mesh",
    "Model",
    "Optimizer",
    "Preprocessing",
    "Schedule",
    "Stage",
    "changed",
    "flag",
    "flatten",
    "idle_fields",
    "load_config",
    "override",
    "own_objects",
    "parse",
    "refuse_idle_fields",
    "to_json",
    "validate",
]
