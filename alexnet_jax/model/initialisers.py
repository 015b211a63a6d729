"""Three ways to draw a layer's first parameters."""

import math

import jax
import jax.numpy as jnp

from alexnet_jax.model.layers import CLASSIFIER, Dropout, Network, Node

PAPER_BIASES_OF_ONE = ("conv2", "conv4", "conv5", "fc6", "fc7")


def draw(key: jax.Array, network: Network, node: Node, name: str, scheme: str) -> jax.Array:
    """One parameter of a convolution or dense layer, from the layer's key: its "kernel" or its "bias"."""
    shape, fan_in = node.parameters[name], math.prod(node.parameters["kernel"][:-1])
    key = jax.random.split(key)[int(name == "bias")]
    if scheme == "pytorch":
        values = jax.random.uniform(key, shape, jnp.float32, -(fan_in**-0.5), fan_in**-0.5)
    elif name == "kernel":
        std = 0.01 if scheme == "paper" else math.sqrt(_gain(network, node) / fan_in)
        values = std * jax.random.normal(key, shape, jnp.float32)
    else:
        values = jnp.full(shape, scheme == "paper" and node.name in PAPER_BIASES_OF_ONE, jnp.float32)
    if (node.name, name, network.loss) == (CLASSIFIER, "bias", "logistic"):
        values -= math.log(network.classes)  # each unit starts at its class's share: the paper's -7
    return values


def _gain(network: Network, node: Node) -> float:
    """He's variance × fan-in: 2 after a ReLU, less what dropout's rescaling adds to the variance."""
    index = network.nodes.index(node)
    if index == 0:
        return 1.0  # pixels arrive with unit variance
    if node.name == CLASSIFIER:
        return 1e-3  # near zero, so that the first loss is the log of the class count
    before = network.nodes[index - 1].layer
    return 2 * (1 - before.rate if isinstance(before, Dropout) else 1)
