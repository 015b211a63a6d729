"""The layers that a table is written in, and the shapes that follow from a table. No JAX here."""

import math
import typing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from alexnet_jax.config import parse
from alexnet_jax.errors import UserError

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Conv:
    filters: int
    size: int
    stride: int = 1
    padding: tuple[int, int] | None = None  # before and after; None keeps the map's size at stride 1
    groups: int = 1

    @property
    def edges(self) -> tuple[int, int]:
        return self.padding or ((self.size - 1) // 2, self.size // 2)


@dataclass(frozen=True)
class Pool:
    """Max pooling. It overlaps when the stride is smaller than the window."""

    size: int
    stride: int
    padding: int = 0  # after the last row and column


@dataclass(frozen=True)
class AverageTo:
    """PyTorch's adaptive average pooling: a map of any size becomes `size` × `size`."""

    size: int


@dataclass(frozen=True)
class LRN:
    """x / (k + scale × Σ x²)^0.75 over five neighbouring channels, which stop at a tower's edge."""

    k: float
    scale: float
    towers: int = 1


@dataclass(frozen=True)
class BatchNorm:
    epsilon: float = 1e-5


@dataclass(frozen=True)
class ReLU:
    pass


@dataclass(frozen=True)
class Tanh:
    pass


@dataclass(frozen=True)
class Root:
    """sqrt(x + epsilon), which evens out the long tail of pretrained features."""

    epsilon: float = 0.01


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Dense:
    units: int


Layer = Conv | Pool | AverageTo | LRN | BatchNorm | ReLU | Tanh | Root | Dropout | Dense
CLASSIFIER = "fc8"  # the last dense layer, however many come before it


@dataclass(frozen=True)
class Node:
    """A layer in its place. Shapes are of one example: (height, width, channels), or (units,) in the head."""

    name: str  # conv1, conv1_bn, conv1_pool, fc6, …
    layer: Layer
    input: Shape
    output: Shape
    parameters: dict[str, Shape]  # kernels are (height, width, inputs / groups, filters) or (inputs, units)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.parameters.values()))

    @property
    def multiplications(self) -> int:
        """For one example, forward, by the direct method."""
        return math.prod(self.parameters.get("kernel", (0,))) * math.prod(self.output[:-1])


@dataclass(frozen=True)
class Network:
    """A whole table. The head reads the trunk's output flattened by row, column and channel."""

    trunk: tuple[Layer, ...]
    head: tuple[Layer, ...]
    image_size: int
    loss: Literal["softmax", "logistic"] = "softmax"

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        layers, nodes = self.trunk + self.head, []
        shape: Shape = (self.image_size, self.image_size, 3)
        names = iter([f"conv{i + 1}" for i in range(sum(isinstance(x, Conv) for x in layers))] + ["fc6", "fc7"])
        for i, layer in enumerate(layers):
            if i == len(self.trunk):
                shape, block = (math.prod(shape),), "features"
            if isinstance(layer, Conv | Dense):
                name = block = CLASSIFIER if i == len(layers) - 1 else next(names)
            else:
                name = f"{block}_{'bn' if isinstance(layer, BatchNorm) else type(layer).__name__.lower()}"
            # Batch norm would cancel a bias, with or without pooling between them.
            cancelled = isinstance(next((x for x in layers[i + 1 :] if not isinstance(x, Pool)), None), BatchNorm)
            output, parameters = _shapes(layer, shape, bias=not cancelled)
            if min(output) < 1:
                raise UserError(f"Images of {self.image_size} pixels vanish at {name}. Raise --model.image-size.")
            nodes.append(Node(name, layer, shape, output, parameters))
            shape = output
        return tuple(nodes)

    @property
    def trunk_nodes(self) -> tuple[Node, ...]:
        return self.nodes[: len(self.trunk)]

    @property
    def head_nodes(self) -> tuple[Node, ...]:
        return self.nodes[len(self.trunk) :]

    @property
    def classes(self) -> int:
        return self.nodes[-1].output[0]

    def to_json(self) -> dict[str, Any]:
        def table(layers: tuple[Layer, ...]) -> list[Any]:
            return [[type(layer).__name__, vars(layer)] for layer in layers]

        return {"trunk": table(self.trunk), "head": table(self.head), "image_size": self.image_size, "loss": self.loss}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Network":
        kinds = {kind.__name__: kind for kind in typing.get_args(Layer)}
        trunk, head = (tuple(parse(kinds[kind], fields) for kind, fields in saved[part]) for part in ("trunk", "head"))
        return cls(trunk, head, saved["image_size"], saved["loss"])


def _shapes(layer: Layer, shape: Shape, bias: bool) -> tuple[Shape, dict[str, Shape]]:
    """The layer's output and its parameters."""
    side, channels = shape[0], shape[-1]
    kernel: Shape
    match layer:
        case Conv(filters, size, stride, _, groups):
            if channels % groups or filters % groups:
                raise UserError(f"{channels} and {filters} filters cannot form {groups} towers. Make them even.")
            side = (side + sum(layer.edges) - size) // stride + 1
            shape, kernel = (side, side, filters), (size, size, channels // groups, filters)
        case Dense(units):
            shape, kernel = (units,), (channels, units)
        case Pool(size, stride, padding):
            side = (side + padding - size) // stride + 1
            return (side, side, channels), {}
        case AverageTo(size):
            return (size, size, channels), {}
        case BatchNorm():
            return shape, {"scale": (channels,), "bias": (channels,)}
        case _:
            return shape, {}
    return shape, {"kernel": kernel} | ({"bias": kernel[-1:]} if bias else {})
