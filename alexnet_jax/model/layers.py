"""The layers that a table is written in, and the shapes that follow from a table."""

import itertools
import math
import typing
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from alexnet_jax.config import parse
from alexnet_jax.config.schema import Count, Share, Whole
from alexnet_jax.errors import UserError

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Conv:
    filters: Count
    size: Count
    stride: Count = 1
    padding: tuple[Whole, Whole] | None = None  # before and after, or one number; None keeps the size at stride 1
    groups: Count = 1

    def __post_init__(self) -> None:
        if isinstance(self.padding, int):
            object.__setattr__(self, "padding", (self.padding, self.padding))

    @property
    def edges(self) -> tuple[int, int]:
        return self.padding or ((self.size - 1) // 2, self.size // 2)


@dataclass(frozen=True)
class Pool:
    """Max pooling. It overlaps when the stride is smaller than the window."""

    size: Count
    stride: Count
    padding: Whole = 0  # after the last row and column


@dataclass(frozen=True)
class AverageTo:
    """PyTorch's adaptive average pooling: a map of any size becomes `size` × `size`."""

    size: Count


@dataclass(frozen=True)
class LRN:
    """x / (k + scale × Σ x²)^0.75 over five neighbouring channels, which stop at a tower's edge."""

    k: float
    scale: float
    towers: Count = 1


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
    rate: Share


@dataclass(frozen=True)
class Dense:
    units: Count


class Shapes(NamedTuple):
    input: Shape
    output: Shape
    parameters: dict[str, Shape]
    statistics: dict[str, Shape]


@dataclass(frozen=True)
class Custom:
    """A user's own Flax module. A table takes the module itself, and wraps it in this."""

    kind: str  # the name of its class
    options: str  # its fields, as JSON
    module: Any = field(default=None, compare=False, repr=False)
    saved: Shapes | None = field(default=None, compare=False, repr=False)  # by a run, to be read without the code


Layer = Conv | Pool | AverageTo | LRN | BatchNorm | ReLU | Tanh | Root | Dropout | Dense | Custom
CLASSIFIER = "fc8"  # the last dense layer, however many come before it


@dataclass(frozen=True)
class Node:
    """A layer in its place. Shapes are of one example: (height, width, channels), or (units,) in the head."""

    name: str  # conv1, conv1_bn, conv1_pool, fc6, …
    block: str  # the last convolution or dense layer so far; "input" and "features" before the first of each
    layer: Layer
    in_head: bool
    hidden: bool  # from the first dense layer up to, and without, the classifier
    input: Shape
    output: Shape
    # Kernels are (height, width, inputs / groups, filters) or (inputs, units). A Custom layer's keys are paths, a/b.
    parameters: dict[str, Shape] = field(compare=False)
    statistics: dict[str, Shape] = field(compare=False)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.parameters.values()))

    @property
    def multiplications(self) -> int:
        """For one example, forward, by the direct method. Those of a Custom layer are not known."""
        known = isinstance(self.layer, Conv | Dense)
        return math.prod(self.parameters["kernel"]) * math.prod(self.output[:-1]) if known else 0


@dataclass(frozen=True)
class Network:
    """A whole table. The head reads the trunk's output flattened by row, column and channel."""

    trunk: tuple[Layer, ...]
    head: tuple[Layer, ...]
    image_size: int
    loss: Literal["softmax", "logistic"] = "softmax"

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        layers, nodes = self.trunk + self.head, list[Node]()
        shape: Shape = (self.image_size, self.image_size, 3)
        convolutions = (f"conv{i}" for i in itertools.count(1))
        dense = itertools.chain(["fc6", "fc7"], (f"fc7_{i}" for i in itertools.count(2)))
        block, hidden, uses = "input", False, Counter[str]()
        for i, layer in enumerate(layers):
            in_head, last = i >= len(self.trunk), i == len(layers) - 1
            if i == len(self.trunk):
                shape, block = (math.prod(shape),), "features"
            if isinstance(layer, Dense):
                name, hidden = (block := CLASSIFIER if last else next(dense)), not last
            else:
                name = (block := next(convolutions)) if isinstance(layer, Conv) else f"{block}_{_short_name(layer)}"
            uses[name] += 1
            name += str(uses[name]) if uses[name] > 1 else ""
            if isinstance(layer, Conv | Pool | AverageTo if len(shape) == 1 else Dense if not in_head else ()):
                raise UserError(f"{name} cannot take an input of shape {shape}. Put dense layers after all maps.")
            # Batch norm would cancel a bias, with or without pooling between them.
            following = (layers[j] for j in range(i + 1, len(layers)) if not isinstance(layers[j], Pool))
            shapes = _shapes(layer, shape, bias=not isinstance(next(following, None), BatchNorm))
            if min(shapes.output) < 1:
                raise UserError(f"Images of {self.image_size} pixels vanish at {name}. Raise --model.image-size.")
            nodes.append(Node(name, block, layer, in_head, hidden, *shapes))
            shape = shapes.output
        return tuple(nodes)

    @property
    def trunk_nodes(self) -> tuple[Node, ...]:
        return self.nodes[: len(self.trunk)]

    @property
    def head_nodes(self) -> tuple[Node, ...]:
        return self.nodes[len(self.trunk) :]

    @property
    def custom_nodes(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if isinstance(node.layer, Custom))

    @property
    def classes(self) -> int:
        return self.nodes[-1].output[0]

    def between(self, after: str | None, until: str | None) -> tuple[Node, ...]:
        """The nodes that follow `after`, up to and with `until`. None is the start, or the end."""
        names = [node.name for node in self.nodes]
        if unknown := {after, until} - {None, *names}:
            raise UserError(f"There is no layer {unknown.pop()}. Choose one of: {', '.join(names)}.")
        return self.nodes[names.index(after) + 1 if after else 0 : names.index(until) + 1 if until else None]

    def to_json(self) -> dict[str, Any]:
        def entry(node: Node) -> list[Any]:
            if isinstance(layer := node.layer, Custom):
                saved = node.input, node.output, node.parameters, node.statistics
                return ["Custom", {"kind": layer.kind, "options": layer.options, "saved": saved}]
            return [type(layer).__name__, vars(layer)]

        trunk, head = ([entry(node) for node in nodes] for nodes in (self.trunk_nodes, self.head_nodes))
        return {"trunk": trunk, "head": head, "image_size": self.image_size, "loss": self.loss}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Network":
        trunk, head = (tuple(itertools.starmap(_layer_from_json, saved[part])) for part in ("trunk", "head"))
        return cls(trunk, head, saved["image_size"], saved["loss"])


def _layer_from_json(kind: str, fields: dict[str, Any]) -> Layer:
    if kind != "Custom":
        return parse({known.__name__: known for known in typing.get_args(Layer)}[kind], fields)
    input, output, *variables = fields["saved"]
    parameters, statistics = ({path: parse(Shape, shape) for path, shape in each.items()} for each in variables)
    saved = Shapes(parse(Shape, input), parse(Shape, output), parameters, statistics)
    return Custom(parse(str, fields["kind"]), parse(str, fields["options"]), saved=saved)


def _short_name(layer: Layer) -> str:
    kind = layer.kind if isinstance(layer, Custom) else type(layer).__name__
    return "bn" if isinstance(layer, BatchNorm) else kind.lower()


def _shapes(layer: Layer, shape: Shape, bias: bool) -> Shapes:
    side, channels = shape[0], shape[-1]
    output: Shape
    kernel: Shape
    match layer:
        case Conv(filters, size, stride, _, groups):
            if channels % groups or filters % groups:
                raise UserError(f"{channels} and {filters} filters cannot form {groups} towers. Make them even.")
            side = (side + sum(layer.edges) - size) // stride + 1
            output, kernel = (side, side, filters), (size, size, channels // groups, filters)
        case Dense(units):
            output, kernel = (units,), (channels, units)
        case Pool(size, stride, padding):
            side = (side + padding - size) // stride + 1
            return Shapes(shape, (side, side, channels), {}, {})
        case AverageTo(size):
            return Shapes(shape, (size, size, channels), {}, {})
        case BatchNorm():
            each = (channels,)
            return Shapes(shape, shape, {"scale": each, "bias": each}, {"mean": each, "var": each})
        case Custom(saved=saved):
            from alexnet_jax.model.custom import infer_shapes  # only a user's layer needs JAX to find its shapes

            return saved if saved and saved.input == shape else infer_shapes(layer, shape)
        case _:
            return Shapes(shape, shape, {}, {})
    return Shapes(shape, output, {"kernel": kernel} | ({"bias": kernel[-1:]} if bias else {}), {})
