"""Where a run's network, preprocessing and first weights come from: its variant, or --init."""

from dataclasses import replace

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from alexnet_jax.config import TORCHVISION_PREPROCESSING, Colour, Config, Model, Preprocessing
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import CLASSIFIER, AverageTo, Conv, Dense, Dropout, Network, Pool, Tanh
from alexnet_jax.model.module import init_weights, weight_shapes
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.model.variants import as_variant, build_network
from alexnet_jax.parallel.sharded import subtree
from alexnet_jax.training.job import Job
from alexnet_jax.training.signals import Stops
from alexnet_jax.training.stages import frozen_layers


def choose_network(config: Config, source: Trained | None, classes: int) -> Network:
    """Weights bring their own table. The config's changes to it still apply."""
    model = config.model
    if source is None:
        return build_network(model, classes)
    if model.head == "auto" and CLASSIFIER not in source.params:
        model = replace(model, head="linear")
    network = build_network(model, classes, as_variant(source.network))
    if model.variant and _outline(named := build_network(model, classes)) != _outline(network):
        raise UserError(
            f"{config.init} brings its own layers, which are not those of --model.variant. Give --model.variant None."
        )
    if model.variant and not isinstance(model.variant, str):  # the user's own table says what head they want
        network = replace(named, image_size=network.image_size)
    for node in network.trunk_nodes:
        found = {path: x.shape for path, x in flatten_dict(source.params.get(node.name, {}), sep="/").items()}
        if found != node.parameters:
            wanted = node.parameters
            raise UserError(f"{config.init} has {node.name} {found}, but the --model options ask for {wanted}.")
    return network


def check_edits(model: Model, network: Network) -> None:
    """Refuses a change that found no layer to act on."""
    layers = [*network.trunk, *network.head[:-1]]
    needs = {"units": Dense, "dropout": Dropout, "pooling": Pool, "activation": Tanh}
    for name, kind in needs.items():
        if getattr(model, name) not in (0, getattr(Model, name)) and not any(isinstance(x, kind) for x in layers):
            raise UserError(f"--model.{name} would have no effect, since this table has no layer for it to change.")


def _outline(network: Network) -> list[object]:
    """The trunk but for its widths and filter sizes, which a config may have changed."""
    layers = [layer for layer in network.trunk if not isinstance(layer, AverageTo)]
    return [replace(layer, filters=0, size=0) if isinstance(layer, Conv) else layer for layer in layers]


def choose_resize(config: Config, source: Trained | None, crop: int, short_side: int | None = None) -> int:
    """Images in memory, whose `short_side` is known, are enlarged only to fill the crop."""
    if config.input.resize:
        if config.input.resize < crop:
            raise UserError(f"--input.resize {config.input.resize} is less than the {crop}-pixel crop. Raise it.")
        return config.input.resize
    if source:
        return round(crop * source.preprocessing.resize / source.preprocessing.crop)
    usual = crop if crop < 64 else 256 if crop == 227 else round(crop * 256 / 224)
    return max(crop, min(usual, short_side or usual))


def choose_colours(
    config: Config, source: Trained | None, measured: tuple[Colour, Colour] | None
) -> tuple[Colour, Colour]:
    """The mean to subtract and the standard deviation to divide by."""
    if source or not measured or config.input.normalize == "imagenet":
        given: Preprocessing = source.preprocessing if source else TORCHVISION_PREPROCESSING
        return given.mean, given.std
    return measured if config.input.normalize == "data" else (measured[0], (1 / 255, 1 / 255, 1 / 255))


def first_weights(job: Job, stops: Stops) -> Weights:
    """The run's first weights, sharded: those of --init that fit, and random ones for the rest."""
    network, sharded = job.record.network, job.sharded
    kept = inherited(job.source, network, job.record.classes) if job.source else Weights({}, {})

    def missing(weights: Weights) -> Weights:
        return Weights(
            *({k: v for k, v in new.items() if k not in old} for new, old in zip(weights, kept, strict=True))
        )

    def draw(seed: jax.Array) -> Weights:
        key = jax.random.fold_in(jax.random.key(seed), 2**32 - 1)  # no step has this number
        return missing(init_weights(network, key, job.config.model.init))

    shardings, seed = sharded.shardings(missing(weight_shapes(network))), np.uint32(job.config.seed)
    # Optimising the random number generators takes XLA five seconds, which only a large network repays.
    quick = {"xla_backend_optimization_level": 0} if sum(node.size for node in network.nodes) < 5e6 else {}
    drawn = stops.compiled(jax.jit(draw, out_shardings=shardings, compiler_options=quick).trace(seed))(seed)
    # Copied, since a CPU array may alias its source and the step writes into it.
    placed = jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, lambda part: np.array(x[part], order="C")),
        kept,
        sharded.shardings(kept),
    )
    return Weights(drawn.params | placed.params, drawn.stats | placed.stats)


def inherited(source: Trained, network: Network, classes: tuple[str, ...]) -> Weights:
    """The trunk; the hidden layers if the head is the same; and the classifier's units of the classes that it names.

    The unit of a new class starts with zero weights, and with the others' mean bias.
    """

    def shapes(of: Network) -> list[object]:
        return [(node.name, node.parameters) for node in of.head_nodes[:-1] if node.parameters] + [of.nodes[-1].input]

    same_head = CLASSIFIER in source.params and shapes(source.network) == shapes(network)
    nodes = network.nodes[:-1] if same_head else network.trunk_nodes
    params, index = subtree(nodes, source.params), {name: i for i, name in enumerate(source.classes)}
    units = np.array([index.get(name, -1) for name in classes], int)
    if same_head and (known := units >= 0).any():
        kernel, bias = (source.params[CLASSIFIER][name][..., units] for name in ("kernel", "bias"))
        params[CLASSIFIER] = {"kernel": kernel * known, "bias": np.where(known, bias, bias[known].mean())}
    return Weights(params, subtree(nodes, source.stats))


def check_inherited(config: Config, source: Trained, network: Network) -> None:
    kept = inherited(source, network, ()).params
    for index, stage in enumerate(config.stages):
        for node in network.head_nodes:
            if node.parameters and node.name in frozen_layers(stage, network) and node.name not in kept:
                raise UserError(
                    f"{config.init} has no weights for this {node.name}, and a stage would freeze it untrained. "
                    f"Add --stages.{index}.first-layer head."
                )
