"""One trunk and one head, which read a table. Both take their part of the same flat tree of parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from alexnet_jax.config import Preprocessing
from alexnet_jax.model import layers
from alexnet_jax.model.initialisers import draw
from alexnet_jax.model.layers import CLASSIFIER, Network, Node
from alexnet_jax.model.placement import Placement
from alexnet_jax.model.trained import Tree, Weights
from alexnet_jax.ops.backend import Backend, choose_backend
from alexnet_jax.ops.convolution import convolve
from alexnet_jax.ops.dropout import dropout
from alexnet_jax.ops.lrn import REACH, lrn
from alexnet_jax.ops.pooling import average_to, max_pool

STATS_MOMENTUM = 0.1  # as in PyTorch
ACTIVATIONS = {layers.ReLU: jax.nn.relu, layers.Tanh: jnp.tanh}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Training:
    """What a training pass knows and inference does not."""

    key: jax.Array
    places: jax.Array  # each example's place in the step's global batch
    frozen: frozenset[str] = field(metadata={"static": True})  # their batch norms use the running statistics


class Part(nn.Module):
    network: Network
    placement: Placement = Placement()
    scheme: str = "he"

    def weights(self, node: Node) -> dict[str, jax.Array]:
        # Not self.param, which would insist on the whole shape where a layout gives a shard.
        return self.variable("params", node.name, lambda: draw(self.make_rng(), self.network, node, self.scheme)).value

    def batch_norm(self, x: jax.Array, node: Node, training: Training | None) -> jax.Array:
        assert isinstance(node.layer, layers.BatchNorm)
        weights, wide, width = self.weights(node), x.astype(jnp.float32), x.shape[-1]
        stats = self.variable("stats", node.name, lambda: {"mean": jnp.zeros(width), "var": jnp.ones(width)})
        mean, var, bias = stats.value["mean"], stats.value["var"], weights["bias"]
        if training and node.name not in training.frozen:
            mean = self.placement.batch_mean(wide.reshape(-1, width).mean(0), node)
            var = self.placement.batch_mean(jnp.square(wide - stop_gradient(mean)).reshape(-1, width).mean(0), node)
            count = len(training.places) * math.prod(node.input[:-1])
            seen = {"mean": mean, "var": var * count / max(count - 1, 1)}
            stats.value = {k: old + STATS_MOMENTUM * (seen[k] - old) for k, old in stats.value.items()}
        scale = weights["scale"] * jax.lax.rsqrt(var + node.layer.epsilon)
        # The mean's gradient goes by way of the bias, which saves the backward pass two sums over the whole map.
        bias -= (mean - stop_gradient(mean)) * scale
        return ((wide - stop_gradient(mean)) * scale + bias).astype(x.dtype)


class Trunk(Part):
    """Images (N, H, W, 3) to features (N, h, w, C), computed in the images' type."""

    backend: Backend = Backend.LAX

    @nn.compact
    def __call__(self, images: jax.Array, training: Training | None = None) -> jax.Array:
        x, axis = self.backend.enter(images), self.backend.rows
        # Biases and activations keep values in order, so they can wait until pooling has dropped three in four.
        waiting: list[Callable[[jax.Array], jax.Array]] = []

        def settled() -> jax.Array:
            return reduce(lambda y, function: function(y), waiting, x).astype(images.dtype)

        for node in self.network.trunk_nodes:
            match node.layer:
                case layers.Pool(size, stride, padding):
                    x = max_pool(x, size, stride, padding, axis)
                case layers.ReLU() | layers.Tanh():
                    waiting.append(ACTIVATIONS[type(node.layer)])
                case layers.Conv():
                    weights = self.weights(node)
                    x = self.conv(settled(), weights["kernel"], node)
                    waiting = [partial(jnp.add, weights["bias"])] if "bias" in weights else []
                case layers.LRN():
                    x, waiting = self.lrn(settled(), node.layer), []
                case layers.BatchNorm():
                    x, waiting = self.batch_norm(settled(), node, training), []
                case layers.AverageTo(size):
                    x, waiting = average_to(settled(), size, axis), []
            if self.is_mutable_collection("activations"):
                self.put_variable("activations", node.name, self.backend.leave(settled()))
        return self.backend.leave(settled())

    def conv(self, x: jax.Array, kernel: jax.Array, node: Node) -> jax.Array:
        assert isinstance(node.layer, layers.Conv)
        if x.shape[-1] < kernel.shape[2]:  # the filters read more channels than this device's tower has
            x = self.placement.all_channels(x)
        groups = x.shape[-1] // kernel.shape[2]
        return convolve(x, kernel.astype(x.dtype), self.backend, node.layer.stride, node.layer.edges, groups)

    def lrn(self, x: jax.Array, layer: layers.LRN) -> jax.Array:
        if layer.towers >= self.placement.towers:
            return lrn(x, layer.k, layer.scale, layer.towers // self.placement.towers)
        return lrn(self.placement.with_neighbours(x, REACH), layer.k, layer.scale, 1)[..., REACH:-REACH]


class Head(Part):
    """Features (N, h, w, C) to float32 logits, computed in the features' type."""

    @nn.compact
    def __call__(self, features: jax.Array, training: Training | None = None) -> jax.Array:
        x, hidden = self.placement.all_channels(features).reshape(len(features), -1), False
        for index, node in enumerate(self.network.head_nodes):
            match node.layer:
                case layers.Dense():
                    weights, last = self.weights(node), node.name == CLASSIFIER
                    x = self.placement.dense(x, weights["kernel"].astype(x.dtype), not hidden, last)
                    x, hidden = (x + weights.get("bias", 0)).astype(jnp.float32 if last else features.dtype), True
                case layers.Dropout(rate) if training and rate:
                    examples, units = self.placement.coordinates(x, hidden)
                    x = dropout(x, rate, jax.random.fold_in(training.key, index), training.places[examples], units)
                case layers.BatchNorm():
                    x = self.batch_norm(x, node, training)
                case layers.Root(epsilon):
                    x = jnp.sqrt(jax.nn.relu(x) + epsilon)
                case layers.ReLU() | layers.Tanh():
                    x = ACTIVATIONS[type(node.layer)](x)
            if self.is_mutable_collection("activations"):
                self.put_variable("activations", node.name, x)
        return x


def normalise(pixels: jax.Array, preprocessing: Preprocessing) -> jax.Array:
    """From values of 0 to 255 to the network's float32 input."""
    mean, std = (255 * jnp.array(colour) for colour in (preprocessing.mean, preprocessing.std))
    return (pixels - mean) * (1 / std)


def init_variables(network: Network, key: jax.Array, scheme: str = "he") -> Weights:
    kinds, (trunk_key, head_key) = ["params", "stats"], jax.random.split(key)
    image = jnp.zeros((1, *network.nodes[0].input))
    features, trunk = Trunk(network, scheme=scheme).init_with_output(trunk_key, image, mutable=kinds)
    head = Head(network, scheme=scheme).init(head_key, features, mutable=kinds)
    return Weights(*({**trunk.get(kind, {}), **head.get(kind, {})} for kind in kinds))


def weight_shapes(network: Network) -> Weights:
    def arrays(shapes: dict[str, tuple[int, ...]]) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    nodes = network.nodes
    return Weights(
        {node.name: arrays(node.parameters) for node in nodes if node.parameters},
        {
            node.name: arrays({"mean": node.output[-1:], "var": node.output[-1:]})
            for node in nodes
            if "scale" in node.parameters
        },
    )


def activations(network: Network, params: Tree, stats: Tree, x: jax.Array) -> dict[str, jax.Array]:
    """Every layer's output at inference, on one device. Under jit, those that go unused cost nothing."""
    variables = {"params": params, "stats": stats}
    features, trunk = Trunk(network, backend=choose_backend(len(x))).apply(variables, x, mutable="activations")
    _, head = Head(network).apply(variables, features, mutable="activations")
    return {**trunk["activations"], **head["activations"]}
