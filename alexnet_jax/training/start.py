"""Where a run's network, preprocessing and first weights come from: its variant, or --init."""

from dataclasses import replace

import jax
import numpy as np

from alexnet_jax.config import TORCHVISION_PREPROCESSING, Colour, Config, Preprocessing
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import CLASSIFIER, Network
from alexnet_jax.model.module import init_weights, weight_shapes
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.model.variants import as_variant, build_network
from alexnet_jax.parallel.sharded import Sharded, own
from alexnet_jax.store.models import class_names


def choose_network(config: Config, source: Trained | None, classes: int) -> Network:
    """Weights bring their own table, in place of the variant's. The config's other changes still apply."""
    model = config.model
    if source is None:
        return build_network(model, classes)
    if model.head == "auto" and CLASSIFIER not in source.params:
        model = replace(model, head="linear")
    network = build_network(model, classes, as_variant(source.network))
    for node in network.trunk_nodes:
        found = {name: array.shape for name, array in source.params.get(node.name, {}).items()}
        if found != node.parameters:
            raise UserError(
                f"{config.init} has {node.name} {found}, but the --model options ask for {node.parameters}."
            )
    return network


def choose_resize(config: Config, source: Trained | None, crop: int) -> int:
    if config.input.resize:
        if config.input.resize < crop:
            raise UserError(f"--input.resize {config.input.resize} is less than the {crop}-pixel crop. Raise it.")
        return config.input.resize
    if source:
        return round(crop * source.preprocessing.resize / source.preprocessing.crop)
    return crop if crop < 64 else 256 if crop == 227 else round(crop * 256 / 224)


def choose_colours(
    config: Config, source: Trained | None, measured: tuple[Colour, Colour] | None
) -> tuple[Colour, Colour]:
    """The mean to subtract and the deviation to divide by."""
    if source or not measured or config.input.normalize == "imagenet":
        given: Preprocessing = source.preprocessing if source else TORCHVISION_PREPROCESSING
        return given.mean, given.std
    return measured if config.input.normalize == "data" else (measured[0], (1 / 255, 1 / 255, 1 / 255))


def first_weights(config: Config, model: Sharded, source: Trained | None, classes: tuple[str, ...]) -> Weights:
    """Born sharded. What `source` has and what fits is taken from it, and only the rest is drawn."""
    kept = inherited(source, model.network, classes) if source else Weights({}, {})

    def missing(weights: Weights) -> Weights:
        return Weights(*({k: v for k, v in tree.items() if k not in kept.params} for tree in weights))

    def draw(seed: jax.Array) -> Weights:
        key = jax.random.fold_in(jax.random.key(seed), 2**32 - 1)  # no step has this number
        return missing(init_weights(model.network, key, config.model.init))

    shardings = model.shardings(missing(weight_shapes(model.network)))
    # Optimising the random number generators takes XLA five seconds, which only a large network repays.
    quick = {"xla_backend_optimization_level": 0} if sum(node.size for node in model.network.nodes) < 5e6 else {}
    drawn = jax.jit(draw, out_shardings=shardings, compiler_options=quick)(np.uint32(config.seed))
    # Copied, since a CPU array may alias its source and the step writes into it.
    placed = jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, lambda part: np.array(x[part], order="C")),
        kept,
        model.shardings(kept),
    )
    return Weights(drawn.params | placed.params, drawn.stats | placed.stats)


def inherited(source: Trained, network: Network, classes: tuple[str, ...]) -> Weights:
    """The trunk; the hidden layers if the head is the same; and the classifier's units if they are these classes'."""

    def shapes(of: Network) -> list[object]:
        return [(node.name, node.parameters) for node in of.head_nodes[:-1] if node.parameters] + [of.nodes[-1].input]

    same_head = CLASSIFIER in source.params and shapes(source.network) == shapes(network)
    nodes = network.nodes[:-1] if same_head else network.trunk_nodes
    params, index = own(nodes, source.params), {name: i for i, name in enumerate(class_names(source))}
    if same_head and index.keys() >= set(classes):
        params[CLASSIFIER] = {
            k: x[..., [index[name] for name in classes]] for k, x in source.params[CLASSIFIER].items()
        }
    elif same_head and not source.classes and len(index) == len(classes):
        params[CLASSIFIER] = source.params[CLASSIFIER]
    return Weights(params, own(nodes, source.stats))
