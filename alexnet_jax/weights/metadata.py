"""What travels with exported weights, as the strings that safetensors and ONNX both keep."""

import json
import math

from alexnet_jax.config import Preprocessing, parse
from alexnet_jax.model.layers import (
    CLASSIFIER,
    LRN,
    AverageTo,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Network,
    Node,
    Pool,
    ReLU,
    Root,
    Tanh,
)
from alexnet_jax.model.trained import Trained
from alexnet_jax.weights.arrays import Unusable

VERSION_KEY, VERSION = "alexnet_jax_format", 2
MAX_SIDE = 4096  # of an image or a map: a few bytes of metadata must not be able to ask for all the memory


def class_names(trained: Trained) -> tuple[str, ...]:
    """Names to show. Where nobody named the outputs these are their numbers, which must never be matched to data."""
    return trained.classes or tuple(map(str, range(trained.network.classes)))


def to_metadata(trained: Trained) -> dict[str, str]:
    fields = {
        VERSION_KEY: 1 if _fits_format_1(trained) else VERSION,
        "network": trained.network.to_json(),
        "classes": class_names(trained),
        "named": bool(trained.classes),
        "preprocessing": {key: value for key, value in vars(trained.preprocessing).items() if value is not None},
    }
    return {key: json.dumps(value) for key, value in fields.items()}


def _fits_format_1(trained: Trained) -> bool:
    """Format 1 has no levels, and only tables whose layers its readers can name and run."""
    network = trained.network
    return (
        trained.preprocessing.levels is None
        and network.nodes[0].name == "conv1"
        and all(isinstance(x, Conv | Pool | AverageTo | LRN | BatchNorm | ReLU | Tanh | Dropout) for x in network.trunk)
        and all(isinstance(x, Dense | BatchNorm | ReLU | Tanh | Root | Dropout) for x in network.head)
        and sum(isinstance(x, Dense) for x in network.head) <= 3
        and all(node.name.endswith("_bn") for node in network.nodes if isinstance(node.layer, BatchNorm))
    )


def from_metadata(metadata: dict[str, str]) -> tuple[Network, tuple[str, ...], Preprocessing]:
    """The table, the class names (none, if they are only the outputs' numbers) and the preprocessing."""
    if metadata[VERSION_KEY] not in map(str, range(1, VERSION + 1)):
        raise Unusable(
            f"it is in format {metadata[VERSION_KEY][:20]!r}, and this version reads up to format {VERSION}. "
            "Upgrade alexnet-jax"
        )
    try:
        network = Network.from_json(json.loads(metadata["network"]))
        classes = parse(tuple[str, ...], json.loads(metadata["classes"]))
        preprocessing = parse(Preprocessing, json.loads(metadata["preprocessing"]))
        if not (_sound(network, preprocessing) and len(classes) in (0, network.classes)):
            raise ValueError("out of range")
    except Exception as error:  # a table of wrong values can raise anything
        raise Unusable("its metadata is damaged. Export it again") from error
    return network, () if metadata.get("named") == "false" else classes, preprocessing


def _sound(network: Network, preprocessing: Preprocessing) -> bool:
    sides = preprocessing.resize, preprocessing.crop, network.image_size
    black, white = preprocessing.levels or (0, 1)
    return (
        all(type(side) is int and 0 < side <= MAX_SIDE for side in sides)
        and -math.inf < black < white < math.inf
        and all(map(math.isfinite, preprocessing.mean))
        and all(0 < std < math.inf for std in preprocessing.std)
        and all(map(_sound_node, network.nodes))
        and network.nodes[-1].name == CLASSIFIER
        and network.loss in ("softmax", "logistic")
    )


def _sound_node(node: Node) -> bool:
    numbers = [value for value in vars(node.layer).values() if isinstance(value, int | float)]
    if max(node.output[:-1], default=0) > MAX_SIDE or not all(0 <= number < math.inf for number in numbers):
        return False
    match node.layer:
        case Conv(size=size) as conv:
            return size > 0 and all(0 <= edge <= MAX_SIDE for edge in conv.edges)
        case Pool(size, stride, padding):
            return padding < size and stride <= MAX_SIDE
        case LRN(towers=towers):
            return node.input[-1] % towers == 0
    return True
