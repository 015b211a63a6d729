"""AlexNet as one Flax module, which reads a table."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from alexnet_jax.config import Model, Preprocessing, parse
from alexnet_jax.config.schema import Count
from alexnet_jax.errors import UserError
from alexnet_jax.model import layers
from alexnet_jax.model.custom import for_mode, module_of
from alexnet_jax.model.layers import Network, Node
from alexnet_jax.model.placement import Placement
from alexnet_jax.model.sublayers import BatchNorm, Linear, Setting, Stateless, Training
from alexnet_jax.model.trained import Weights
from alexnet_jax.model.variants import as_variant, build_network
from alexnet_jax.ops.kernels import REFERENCE, Kernels, choose_kernels
from alexnet_jax.ops.product import widened

IMAGENET_CLASSES = 1000


class AlexNet(nn.Module):
    """Normalised images (N, H, W, 3) to float32 logits (N, classes), computed in the images' type.

        model = AlexNet("owt_bn", classes=10, image_size=64)
        variables = model.init(key, x)
        logits, new = model.apply(variables, x, train=True, rngs={"dropout": key}, mutable="batch_stats")

    Attributes:
        variant: a variant's name, or a table: a list of layers and Flax modules, up to the classifier. None is `owt`,
            or under `fit` the table that `init` brings.
        classes: None is 1,000, or under `fit` the data's.
        initializer: how weights are drawn: "he", "paper" or "pytorch".
        loss, activation, …, image_size: changes to the table, as in `config.Model`.
        ops: a set of kernels. None is the back end's tuned set.
        placement: how `Sharded` spreads the layers over devices.
    """

    variant: Any = None
    classes: int | None = None
    initializer: str = "he"
    loss: str = "softmax"
    activation: str = "relu"
    lrn: str | None = None
    pooling: str = "overlapping"
    dropout: float | None = None
    batch_norm: bool | None = None
    towers: int | None = None
    filters: Sequence[int] | None = None
    kernels: Sequence[int] | None = None
    average_to: int | None = None
    units: int | None = None
    head: str = "variant"
    image_size: int | None = None
    ops: Kernels | None = None
    placement: Placement = Placement()

    def __post_init__(self) -> None:
        if not isinstance(self.variant, str | Network | None):  # or Flax would adopt the modules in it
            object.__setattr__(self, "variant", as_variant(self.variant))
        for name in ("filters", "kernels"):
            if isinstance(value := getattr(self, name), list):  # so that it can be a static argument
                object.__setattr__(self, name, tuple(value))
        super().__post_init__()

    @classmethod
    def from_config(cls, model: Model, classes: int | None = None) -> "AlexNet":
        return cls(classes=classes, **{_attribute(name): value for name, value in vars(model).items()})

    @property
    def config(self) -> Model:
        """The variant and its changes, checked."""
        values = {field.name: getattr(self, _attribute(field.name)) for field in fields(Model)}
        if isinstance(self.variant, Network) and self.variant.loss != Model.loss:
            values["loss"] = self.variant.loss
        return parse(Model, values, "model")

    @property
    def network(self) -> Network:
        """The table, with every layer's name and shapes in its `nodes`."""
        usual = self.variant.classes if isinstance(self.variant, Network) else IMAGENET_CLASSES
        network = build_network(self.config, parse(Count | None, self.classes, "AlexNet.classes") or usual)
        return self.variant if network == self.variant else network  # whose nodes are worked out already

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool | Training = False, *, after: str | None = None, until: str | None = None
    ) -> jax.Array:
        """Runs the layers that follow `after`, up to and with `until`: by default all.

        With `train`, dropout draws from the "dropout" generator, and batch norm updates "batch_stats".
        """
        x = jnp.asarray(x)
        network = self.network if after else self._network_for(x)
        nodes = network.between(after, until)
        if train and not isinstance(train, Training):
            drops = any(isinstance(node.layer, layers.Dropout) and node.layer.rate for node in nodes)
            train = Training(self.make_rng("dropout") if drops else None, jnp.arange(len(x)))
        kernels = REFERENCE if self.is_initializing() else self.ops or choose_kernels(None if train else len(x))
        setting = Setting(network, self.initializer, kernels, self.placement, train or None, x.dtype)
        every_output = self.is_initializing() or self.is_mutable_collection("intermediates")

        # Biases and activations are monotonic, so they commute with max pooling, which leaves a quarter of the values.
        deferred: list[Callable[[jax.Array], jax.Array]] = []

        def apply_deferred(x: jax.Array) -> jax.Array:
            steps, deferred[:] = deferred[:], []
            return kernels.leave(reduce(lambda y, step: step(y), steps, kernels.enter(x))) if steps else x

        for node in nodes:
            if node.in_head and x.ndim > 2:
                x = self.placement.all_channels(apply_deferred(x)).reshape(len(x), -1)
            layer = self._sublayer(node, setting)
            match None if every_output else node.layer:
                case layers.Conv():
                    x = kernels.leave(layer.product(kernels.enter(apply_deferred(x))))
                    deferred.append(layer.biased)
                case layers.ReLU() | layers.Tanh():
                    deferred.append(layer.compute)
                case layers.Pool():
                    x = layer(x)
                case _:
                    x = layer(apply_deferred(x))
        return apply_deferred(x)

    @nn.nowrap
    def _network_for(self, x: jax.Array) -> Network:
        """As Flax's own layers do, it takes its size from its input, unless it was given one."""
        network = self.network
        if x.shape[1:] != (*x.shape[1:2] * 2, 3) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise UserError(f"AlexNet takes normalised floats of shape (N, side, side, 3), not {x.dtype} {x.shape}.")
        resized = network if x.shape[1] == network.image_size else replace(network, image_size=x.shape[1])
        if self.image_size and resized.head_nodes[0].input != network.head_nodes[0].input:
            raise UserError(f"This AlexNet is built for images of {self.image_size} pixels, not {x.shape[1]}.")
        return resized

    @nn.nowrap
    def _sublayer(self, node: Node, setting: Setting) -> Any:
        if not isinstance(node.layer, layers.Custom):
            kinds = {layers.Conv: Linear, layers.Dense: Linear, layers.BatchNorm: BatchNorm}
            key = self.make_rng() if node.parameters and self.is_initializing() else None
            return kinds.get(type(node.layer), Stateless)(node, setting, key, name=node.name)
        training, module = setting.training, module_of(node.layer)
        frozen = bool(training and node.statistics and node.name in training.frozen)
        changes, keywords = for_mode(module, train=bool(training) and not frozen)
        module = module.copy(name=node.name, **changes)
        return lambda x: module(x, **keywords).astype(setting.dtype)


def _attribute(field: str) -> str:
    """A field called `init` would hide Flax's method."""
    return "initializer" if field == "init" else field


def normalise(pixels: jax.Array, preprocessing: Preprocessing) -> jax.Array:
    """From values of 0 to 255 to the network's float32 input."""
    mean, std = (255 * jnp.array(colour, jnp.float32) for colour in (preprocessing.mean, preprocessing.std))
    return (widened(pixels) - mean) * (1 / std)


def init_weights(network: Network, key: jax.Array, initializer: str = "he") -> Weights:
    """The trunk and the head have a key each, so that a change to one leaves the other's weights as they were."""
    module, trunk_end = AlexNet(network, initializer=initializer), network.trunk_nodes[-1].name
    image, (trunk_key, head_key) = jnp.zeros((1, *network.nodes[0].input), "float32"), jax.random.split(key)
    features, trunk = module.init_with_output(trunk_key, image, until=trunk_end)
    head = module.init(head_key, features, after=trunk_end)
    weights = Weights(*({**trunk.get(kind, {}), **head.get(kind, {})} for kind in ("params", "batch_stats")))
    return jax.tree.map(lambda x: x.astype(jnp.float32), nn.unbox(weights))


def weight_shapes(network: Network) -> Weights:
    def arrays(shapes: dict[str, layers.Shape]) -> dict[str, Any]:
        return unflatten_dict({path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in shapes.items()}, "/")

    return Weights(
        {node.name: arrays(node.parameters) for node in network.nodes if node.parameters},
        {node.name: arrays(node.statistics) for node in network.nodes if node.statistics},
    )
