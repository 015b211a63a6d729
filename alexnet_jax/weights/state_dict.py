"""Between our parameters and the state dict of `torchvision.models.alexnet`."""

import numpy as np

from alexnet_jax.config import Model
from alexnet_jax.model.layers import CLASSIFIER, Dropout, Layer, Network, Node, Shape
from alexnet_jax.model.trained import Tree
from alexnet_jax.model.variants import build_network
from alexnet_jax.weights.arrays import aligned_copy

MODULES = {
    "conv1": "features.0",
    "conv2": "features.3",
    "conv3": "features.6",
    "conv4": "features.8",
    "conv5": "features.10",
    "fc6": "classifier.1",
    "fc7": "classifier.4",
    CLASSIFIER: "classifier.6",
}


def torchvision_network(classes: int) -> Network:
    return build_network(Model("torchvision"), classes)


def is_torchvision(network: Network) -> bool:
    """Whether it computes, at inference, what torchvision's AlexNet computes."""

    def active(table: Network) -> list[Layer]:
        return [layer for layer in table.trunk + table.head if not isinstance(layer, Dropout)]

    return active(network) == active(torchvision_network(network.classes))


def expected_shapes(network: Network, part: str) -> dict[str, Shape]:
    """Of the state dict's tensors under `features` or `classifier`, by their keys inside that module."""
    shapes: dict[str, Shape] = {}
    for node in network.nodes:
        module, _, index = MODULES.get(node.name, "").partition(".")
        if module == part:
            *window, inputs, outputs = node.parameters["kernel"]
            shapes |= {f"{index}.weight": (outputs, inputs, *window), f"{index}.bias": (outputs,)}
    return shapes


def from_state_dict(tensors: dict[str, np.ndarray]) -> tuple[Network, Tree]:
    """The table and the parameters, from tensors that fit. Convolutions alone get a table of 1,000 classes."""
    whole = f"{MODULES[CLASSIFIER]}.bias" in tensors
    network = torchvision_network(len(tensors[f"{MODULES[CLASSIFIER]}.bias"]) if whole else 1000)
    nodes = [node for node in (network.nodes if whole else network.trunk_nodes) if node.parameters]
    params = {}
    for node in nodes:
        *window, channels = _field(network, node)
        weight = tensors[f"{MODULES[node.name]}.weight"].reshape(-1, channels, *window)
        kernel = aligned_copy(np.moveaxis(weight, (0, 1), (-1, -2))).reshape(node.parameters["kernel"])
        params[node.name] = {"kernel": kernel, "bias": aligned_copy(tensors[f"{MODULES[node.name]}.bias"])}
    return network, params


def to_state_dict(network: Network, params: Tree) -> dict[str, np.ndarray]:
    tensors = {}
    for node in network.nodes:
        if node.parameters:
            kernel = np.asarray(params[node.name]["kernel"])
            weight = aligned_copy(np.moveaxis(kernel.reshape(*_field(network, node), -1), (-1, -2), (0, 1)))
            tensors[f"{MODULES[node.name]}.weight"] = weight.reshape(len(weight), -1, *kernel.shape[:-2])
            tensors[f"{MODULES[node.name]}.bias"] = np.asarray(params[node.name]["bias"])
    return tensors


def _field(network: Network, node: Node) -> Shape:
    """What a filter or unit reads. Our channel comes last and PyTorch's first, in fc6's inputs too."""
    return network.trunk_nodes[-1].output if node.name == "fc6" else node.parameters["kernel"][:-1]
