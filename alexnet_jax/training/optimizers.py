"""The config's optimizers, from optax's parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax

from alexnet_jax.config import Optimizer
from alexnet_jax.config.schema import is_transformation
from alexnet_jax.model.layers import Conv, Network
from alexnet_jax.model.trained import Tree

type OptimizerFactory = Callable[[Any], optax.GradientTransformation]  # takes the step's learning rate
LARS_TRUST = 1e-3


def optimizer_factory(optimizer: Any, network: Network) -> OptimizerFactory:
    """From a config's optimizer, an optax optimizer, or a function such as `optax.lion` that makes one."""
    if isinstance(optimizer, Optimizer):
        return partial(_built_in, optimizer, network)
    return (lambda _: optimizer) if is_transformation(optimizer) else optimizer


def _built_in(config: Optimizer, network: Network, rate: Any) -> optax.GradientTransformation:
    convolutions = {node.name for node in network.nodes if isinstance(node.layer, Conv)}

    def group(path: Any, _: Any) -> str:
        return "biases" if path[-1].key != "kernel" else "filters" if path[0].key in convolutions else "matrices"

    def groups(params: Tree) -> Any:
        return jax.tree.map_with_path(group, params)

    multiples = {  # of the learning rate and of the weight decay
        "filters": (config.trunk_rate, config.trunk_decay),
        "matrices": (1.0, 1.0),
        "biases": (config.bias_rate, float(config.decay_biases)),
    }
    transformations = {
        name: _chain(config, name, rate * a, config.weight_decay * b) for name, (a, b) in multiples.items()
    }
    return optax.partition(transformations, groups)  # type: ignore[arg-type]


def _chain(config: Optimizer, group: str, rate: Any, weight_decay: float) -> optax.GradientTransformation:
    step, decay = optax.scale_by_learning_rate(rate), optax.add_decayed_weights(weight_decay)
    momentum = optax.trace(config.momentum, nesterov=config.name in ("nesterov", "muon"))
    match config.name, group:
        case "muon", "filters":  # not for dense kernels: orthogonalising a sharded matrix would gather it
            filters = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
            muon = optax.contrib.scale_by_muon(
                ns_steps=3,
                beta=config.momentum,
                preconditioning="schatten",
                weight_dimension_numbers=lambda params: jax.tree.map(lambda _: filters, params),
            )
            return optax.chain(muon, decay, step)
        case "lars", "filters" | "matrices":
            return optax.chain(decay, optax.scale_by_trust_ratio(trust_coefficient=LARS_TRUST), step, momentum)
        case "paper" | "lars", _:  # v ← 0.9 v − rate × (g + decay × w): a cut in the rate takes effect gradually
            return optax.chain(decay, step, momentum)
        case "adam", _:
            return optax.chain(decay, optax.scale_by_adam(b1=config.momentum), step)
        case "adamw", _:
            return optax.chain(optax.scale_by_adam(b1=config.momentum), decay, step)
    return optax.chain(decay, momentum, step)


def batch_scaling(optimizer: Any, ratio: float) -> float:
    """The learning rate's factor at `ratio` times the reference batch: linear, or the square root for Adam and Muon.

    A user's optimizer keeps the rate that it was given.
    """
    if not isinstance(optimizer, Optimizer):
        return 1.0
    return ratio**0.5 if optimizer.name in ("adam", "adamw", "muon") else ratio
