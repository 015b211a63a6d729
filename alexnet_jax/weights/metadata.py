"""What travels with exported weights, as the strings that safetensors and ONNX both keep."""

import json
import math

from alexnet_jax.config import Preprocessing, parse
from alexnet_jax.model.layers import CLASSIFIER, LRN, Conv, Network, Node, Pool
from alexnet_jax.model.trained import Trained
from alexnet_jax.weights.arrays import Unusable

VERSION_KEY, VERSION = "alexnet_jax_format", 1
MAX_SIDE = 4096  # of an image or a map: a few bytes of metadata must not be able to ask for all the memory


def describe(trained: Trained) -> dict[str, str]:
    fields = {
        VERSION_KEY: VERSION,
        "network": trained.network.to_json(),
        "classes": trained.classes,
        "preprocessing": vars(trained.preprocessing),
    }
    return {key: json.dumps(value) for key, value in fields.items()}


def interpret(metadata: dict[str, str]) -> tuple[Network, tuple[str, ...], Preprocessing]:
    """The table, the class names and the preprocessing."""
    if metadata[VERSION_KEY] != str(VERSION):
        raise Unusable(
            f"it is in format {metadata[VERSION_KEY][:20]!r}, and this version reads format {VERSION}. "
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
    return network, classes, preprocessing


def _sound(network: Network, preprocessing: Preprocessing) -> bool:
    sides = preprocessing.resize, preprocessing.crop, network.image_size
    return (
        all(type(side) is int and 0 < side <= MAX_SIDE for side in sides)
        and all(map(math.isfinite, preprocessing.mean))
        and all(0 < deviation < math.inf for deviation in preprocessing.std)
        and all(_sound_node(node, 3) and node.output[0] <= MAX_SIDE for node in network.trunk_nodes)
        and all(_sound_node(node, 1) for node in network.head_nodes)
        and network.nodes[-1].name == CLASSIFIER
        and network.loss in ("softmax", "logistic")
    )


def _sound_node(node: Node, axes: int) -> bool:
    numbers = [value for value in vars(node.layer).values() if isinstance(value, int | float)]
    if len(node.output) != axes or not all(0 <= number < math.inf for number in numbers):
        return False
    match node.layer:
        case Conv(size=size) as conv:
            return size > 0 and all(0 <= edge <= MAX_SIDE for edge in conv.edges)
        case Pool(size, stride, padding):
            return padding < size and stride <= MAX_SIDE
        case LRN(towers=towers):
            return node.input[-1] % towers == 0
    return True
