"""Three ways to draw a layer's first parameters."""

import math

import jax
import jax.numpy as jnp

from alexnet_jax.model.layers import CLASSIFIER, BatchNorm, Dropout, Network, Node

PAPER_BIASES_OF_ONE = ("conv2", "conv4", "conv5", "fc6", "fc7")


def draw(key: jax.Array, network: Network, node: Node, scheme: str) -> dict[str, jax.Array]:
    if isinstance(node.layer, BatchNorm):
        return {"scale": jnp.ones(node.output[-1]), "bias": jnp.zeros(node.output[-1])}
    shape = node.parameters["kernel"]
    fan_in, (kernel_key, bias_key) = math.prod(shape[:-1]), jax.random.split(key)
    if scheme == "pytorch":
        bound = fan_in**-0.5
        kernel = jax.random.uniform(kernel_key, shape, minval=-bound, maxval=bound)
        bias = jax.random.uniform(bias_key, shape[-1:], minval=-bound, maxval=bound)
    else:
        deviation = 0.01 if scheme == "paper" else math.sqrt(_gain(network, node) / fan_in)
        kernel = deviation * jax.random.normal(kernel_key, shape)
        bias = jnp.full(shape[-1], scheme == "paper" and node.name in PAPER_BIASES_OF_ONE, jnp.float32)
    if node.name == CLASSIFIER and network.loss == "logistic":
        bias -= math.log(network.classes)  # each unit starts at its class's share: the paper's -7
    return {"kernel": kernel} | ({"bias": bias} if "bias" in node.parameters else {})


def _gain(network: Network, node: Node) -> float:
    """He's variance × fan-in: it makes up for what the layer before did to the signal's power."""
    index = network.nodes.index(node)
    if index == 0:
        return 1.0  # pixels arrive with unit variance
    if node.name == CLASSIFIER:
        return 1e-3  # near zero, so that the first loss is the log of the class count
    before = network.nodes[index - 1].layer
    return 2 * (1 - before.rate if isinstance(before, Dropout) else 1)
