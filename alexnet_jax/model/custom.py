"""A user's own Flax module as a layer of a table: its shapes, how it is called, and how a run remembers it."""

import dataclasses
import inspect
import json
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import Custom, Shape, Shapes
from alexnet_jax.naming import describe

INFERENCE_FLAGS = ("deterministic", "use_running_average")  # Flax's own words for "not training"
_WRAPPED: dict[Custom, nn.Module] = {}  # so that a run's table finds the modules that this process has built


def wrap(module: nn.Module) -> Custom:
    fields = [f for f in dataclasses.fields(module) if f.name not in ("parent", "name")]  # type: ignore[arg-type]
    chosen = {f.name: value for f in fields if (value := getattr(module, f.name)) is not f.default}
    layer = Custom(type(module).__name__, json.dumps(chosen, default=lambda value: {"python": describe(value)}), module)
    _WRAPPED[layer] = module
    return layer


def module_of(layer: Custom) -> nn.Module:
    """A saved layer is looked for among the classes that are loaded. A file never causes an import."""
    if (module := layer.module or _WRAPPED.get(layer)) is not None:
        return module
    kinds = [kind for kind in _subclasses(nn.Module) if kind.__name__ == layer.kind]
    if len(kinds) != 1 or '"python"' in layer.options:
        raise UserError(
            f"This model has a layer of your own, {layer.kind}, whose code is not in its files. "
            "Open it from Python, after building the AlexNet that it was trained as."
        )
    return kinds[0](**{k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(layer.options).items()})


def _subclasses(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in kind.__subclasses__():
        yield from (subclass, *_subclasses(subclass))


def for_mode(module: nn.Module, train: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields to change and the keywords to pass, so that the module trains or does not."""
    modes = dict.fromkeys(("train", "training"), train) | dict.fromkeys(INFERENCE_FLAGS, not train)
    fields = {name: not train for name in INFERENCE_FLAGS if getattr(module, name, True) is not True}
    takes = inspect.signature(module.__call__).parameters  # type: ignore[operator]
    return fields, {name: value for name, value in modes.items() if name in takes and not hasattr(module, name)}


def infer_shapes(layer: Custom, shape: Shape) -> Shapes:
    module = module_of(layer)
    fields, keywords = for_mode(module, train=False)
    start = module.clone(**fields).init_with_output
    y, variables = jax.eval_shape(lambda: nn.unbox(start(jax.random.key(0), jnp.zeros((2, *shape)), **keywords)))
    if others := variables.keys() - {"params", "batch_stats"}:
        raise UserError(f"{layer.kind} has the variables {min(others)!r}. Keep its state in 'batch_stats'.")
    output: Shape = getattr(y, "shape", ())
    if output[:1] != (2,) or not (len(output) == 2 or (len(output) == 4 and output[1] == output[2])):
        raise UserError(f"{layer.kind} must give square maps (N, H, W, C) or features (N, F), not {output}.")
    parameters, statistics = (
        {path: x.shape for path, x in flatten_dict(variables.get(kind, {}), sep="/").items()}
        for kind in ("params", "batch_stats")
    )
    return Shapes(shape, output[1:], parameters, statistics)
