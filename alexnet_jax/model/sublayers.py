"""One layer of a table as a Flax module. Each takes and gives NHWC maps or (N, units), whatever its kernels' order."""

import math
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from alexnet_jax.errors import UserError
from alexnet_jax.model import layers
from alexnet_jax.model.initialisers import draw
from alexnet_jax.model.layers import CLASSIFIER, Network, Node
from alexnet_jax.model.placement import Placement
from alexnet_jax.ops.dropout import dropout
from alexnet_jax.ops.kernels import Kernels
from alexnet_jax.ops.pooling import average_to
from alexnet_jax.ops.product import widened
from alexnet_jax.ops.reference import REACH

STATS_MOMENTUM = 0.1  # as in PyTorch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Training:
    """What a training pass knows and inference does not."""

    key: jax.Array | None  # for dropout
    example_ids: jax.Array  # each example's index in the step's global batch
    frozen: frozenset[str] = field(default=frozenset(), metadata={"static": True})  # their statistics stay as they are


@dataclass(frozen=True, eq=False)
class Setting:
    """What all the layers of one pass share."""

    network: Network
    initializer: str
    kernels: Kernels
    placement: Placement
    training: Training | None
    dtype: jnp.dtype


class Sublayer(nn.Module):
    node: Node
    setting: Setting
    key: Any = None  # to draw its parameters with

    def __call__(self, x: jax.Array) -> jax.Array:
        kernels = self.setting.kernels
        return kernels.leave(self.compute(kernels.enter(x)))

    @nn.nowrap
    def compute(self, x: jax.Array) -> jax.Array:
        """In the kernels' order of axes."""
        raise NotImplementedError


class Linear(Sublayer):
    """A convolution or a dense layer. The bias is a step of its own, so that it can wait until after pooling."""

    def setup(self) -> None:
        def first(name: str) -> jax.Array:
            return draw(self.key, self.setting.network, self.node, name, self.setting.initializer)

        # Not self.param, which would insist on the whole shape where a layout gives a shard.
        self.weights = {name: self.variable("params", name, first, name).value for name in self.node.parameters}
        found, wanted = self.weights["kernel"].shape, self.node.parameters["kernel"]
        if type(self.setting.placement) is Placement and found != wanted:
            raise UserError(f"The variables' {self.name} is {found}, but this model and its input need {wanted}.")

    @nn.nowrap
    def compute(self, x: jax.Array) -> jax.Array:
        return self.biased(self.product(x))

    @nn.nowrap
    def product(self, x: jax.Array) -> jax.Array:
        layer, placement, kernel = self.node.layer, self.setting.placement, self.weights["kernel"].astype(x.dtype)
        if not isinstance(layer, layers.Conv):
            first = not any(node.hidden for node in self.setting.network.between(None, self.node.name)[:-1])
            return placement.dense(x, kernel, first, last=self.node.name == CLASSIFIER)
        if x.shape[-1] < kernel.shape[2]:  # the filters read more channels than this device's tower has
            x = placement.all_channels(x)
        return self.setting.kernels.convolve(x, kernel, layer.stride, layer.edges, x.shape[-1] // kernel.shape[2])

    @nn.nowrap
    def biased(self, x: jax.Array) -> jax.Array:
        x = x + self.weights["bias"] if "bias" in self.weights else x
        return widened(x) if self.node.name == CLASSIFIER else x.astype(self.setting.dtype)


class BatchNorm(Sublayer):
    def setup(self) -> None:
        width = self.node.output[-1]
        self.scale = self.variable("params", "scale", jnp.ones, width, jnp.float32).value
        self.bias = self.variable("params", "bias", jnp.zeros, width, jnp.float32).value
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, width, jnp.float32)
        self.var = self.variable("batch_stats", "var", jnp.ones, width, jnp.float32)

    @nn.nowrap
    def compute(self, x: jax.Array) -> jax.Array:
        assert isinstance(self.node.layer, layers.BatchNorm)
        wide, mean, var, training = widened(x), self.mean.value, self.var.value, self.setting.training
        if training and self.name not in training.frozen and not self.is_initializing():
            mean = self._batch_mean(wide)
            var = self._batch_mean(jnp.square(wide - stop_gradient(mean)))
            count = len(training.example_ids) * math.prod(self.node.input[:-1])
            self.mean.value += STATS_MOMENTUM * (mean - self.mean.value)
            self.var.value += STATS_MOMENTUM * (var * count / max(count - 1, 1) - self.var.value)
        scale = self.scale * jax.lax.rsqrt(var + self.node.layer.epsilon)
        # The mean's gradient goes by way of the bias, which saves the backward pass two sums over the whole map.
        bias = self.bias - (mean - stop_gradient(mean)) * scale
        return ((wide - stop_gradient(mean)) * scale + bias).astype(x.dtype)

    @nn.nowrap
    def _batch_mean(self, x: jax.Array) -> jax.Array:
        return self.setting.placement.batch_mean(x.reshape(-1, x.shape[-1]).mean(0), self.node)


class Stateless(Sublayer):
    """The layers that have no variables."""

    @nn.nowrap
    def compute(self, x: jax.Array) -> jax.Array:
        kernels, placement = self.setting.kernels, self.setting.placement
        match self.node.layer:
            case layers.ReLU():
                return jax.nn.relu(x)
            case layers.Tanh():
                return jnp.tanh(x)
            case layers.Root(epsilon):
                return jnp.sqrt(jax.nn.relu(x) + epsilon)
            case layers.Pool(size, stride, padding):
                return kernels.max_pool(x, size, stride, padding, kernels.rows)
            case layers.AverageTo(size):
                return average_to(x, size, kernels.rows)
            case layers.LRN(k, scale, towers) if towers >= placement.towers:
                return kernels.lrn(x, k, scale, towers // placement.towers)
            case layers.LRN(k, scale):
                return kernels.lrn(placement.with_neighbours(x, REACH), k, scale, 1)[..., REACH:-REACH]
            case layers.Dropout(rate) if rate and (training := self.setting.training):
                return kernels.enter(self._dropout(kernels.leave(x), rate, training))
        return x

    @nn.nowrap
    def _dropout(self, x: jax.Array, rate: float, training: Training) -> jax.Array:
        assert training.key is not None
        network, placement, node = self.setting.network, self.setting.placement, self.node
        key = jax.random.fold_in(training.key, (network.head_nodes + network.trunk_nodes).index(node))
        pixels = jnp.arange(math.prod(node.output[:-1]))[:, None]
        units = (pixels * node.output[-1] + placement.units(x.shape[-1], node)).ravel()
        examples = training.example_ids[placement.examples(len(x), node)]
        return dropout(x.reshape(len(x), -1), rate, key, examples, units).reshape(x.shape)
