"""The AlexNets as tables, and the changes that a config may make to one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from types import UnionType
from typing import Any

from alexnet_jax.config import Model, parse
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import (
    LRN,
    AverageTo,
    BatchNorm,
    Conv,
    Custom,
    Dense,
    Dropout,
    Layer,
    Network,
    Pool,
    ReLU,
    Root,
    Tanh,
)

type Block = tuple[Layer, ...]
DEFAULT = "owt"

# The paper multiplies the sum by α = 1e-4. Krizhevsky's code (cuda-convnet) and Caffe multiply it by α / 5.
LRNS = {"paper": LRN(2, 1e-4), "convnet": LRN(2, 2e-5), "caffe": LRN(1, 2e-5)}


@dataclass(frozen=True)
class Variant:
    image_size: int | None  # None: whatever the data or the config says, or else 224
    blocks: tuple[Block, ...]  # one for each convolution
    head: Block = (Dense(4096), ReLU(), Dropout(0.5), Dense(4096), ReLU(), Dropout(0.5))  # up to the classifier


# fmt: off
VARIANTS = {
    "paper": Variant(224, (
        (Conv(96, size=11, stride=4, padding=(0, 3)), ReLU(), replace(LRNS["paper"], towers=2), Pool(3, 2)),
        (Conv(256, size=5, groups=2), ReLU(), replace(LRNS["paper"], towers=2), Pool(3, 2)),
        (Conv(384, size=3), ReLU()),
        (Conv(384, size=3, groups=2), ReLU()),
        (Conv(256, size=3, groups=2), ReLU(), Pool(3, 2)),
    )),
    "caffe": Variant(227, (
        (Conv(96, size=11, stride=4, padding=(0, 0)), ReLU(), LRNS["caffe"], Pool(3, 2)),
        (Conv(256, size=5, groups=2), ReLU(), LRNS["caffe"], Pool(3, 2)),
        (Conv(384, size=3), ReLU()),
        (Conv(384, size=3, groups=2), ReLU()),
        (Conv(256, size=3, groups=2), ReLU(), Pool(3, 2)),
    )),
    "merged": Variant(224, (
        (Conv(96, size=11, stride=4, padding=(0, 3)), ReLU(), LRNS["paper"], Pool(3, 2)),
        (Conv(256, size=5), ReLU(), LRNS["paper"], Pool(3, 2)),
        (Conv(384, size=3), ReLU()),
        (Conv(384, size=3), ReLU()),
        (Conv(256, size=3), ReLU(), Pool(3, 2)),
    )),
    "owt": Variant(224, (
        (Conv(64, size=11, stride=4, padding=(0, 3)), LRNS["convnet"], Pool(3, 2), ReLU()),
        (Conv(192, size=5), ReLU(), LRNS["convnet"], Pool(3, 2)),
        (Conv(384, size=3), ReLU()),
        (Conv(256, size=3), ReLU()),
        (Conv(256, size=3), Pool(3, 2), ReLU()),
    )),
    "torchvision": Variant(224, (
        (Conv(64, size=11, stride=4, padding=(2, 2)), ReLU(), Pool(3, 2)),
        (Conv(192, size=5), ReLU(), Pool(3, 2)),
        (Conv(384, size=3), ReLU()),
        (Conv(256, size=3), ReLU()),
        (Conv(256, size=3), ReLU(), Pool(3, 2), AverageTo(6)),
    ), head=(Dropout(0.5), Dense(4096), ReLU(), Dropout(0.5), Dense(4096), ReLU())),
    "owt_bn": Variant(224, (
        (Conv(64, size=11, stride=4, padding=(0, 3)), Pool(3, 2), BatchNorm(), ReLU()),
        (Conv(192, size=5), Pool(3, 2), BatchNorm(), ReLU()),
        (Conv(384, size=3), BatchNorm(), ReLU()),
        (Conv(256, size=3), BatchNorm(), ReLU()),
        (Conv(256, size=3), Pool(3, 2), BatchNorm(), ReLU()),
    )),
    "small": Variant(32, (
        (Conv(64, size=5), Pool(3, 2, padding=1), BatchNorm(), ReLU()),
        (Conv(192, size=5), Pool(3, 2, padding=1), BatchNorm(), ReLU()),
        (Conv(384, size=3), BatchNorm(), ReLU()),
        (Conv(256, size=3), BatchNorm(), ReLU()),
        (Conv(256, size=3), Pool(3, 2, padding=1), BatchNorm(), ReLU()),
    ), head=(Dense(1024), ReLU(), Dropout(0.2), Dense(1024), ReLU(), Dropout(0.2))),
}

# New heads for a pretrained trunk.
HEADS: dict[str, Block] = {
    "bottleneck": (Dropout(0.5), Dense(128), BatchNorm(), ReLU(), Dropout(0.3)),
    "linear": (Root(), Dropout(0.5)),
}
# fmt: on


def as_variant(table: Any) -> Variant:
    """From a variant's name, a trained network, or the user's table: a Variant, or layers up to the classifier.

    In a list, the head begins at the first Dense, or at the Dropout just before it.
    """
    if table is None or isinstance(table, str):
        return VARIANTS[table or DEFAULT]
    if isinstance(table, Network):
        return Variant(table.image_size, _blocks(table.trunk), table.head[:-1])
    if isinstance(table, Variant):
        return Variant(table.image_size, _blocks(_layers(table.blocks)), _layers(table.head))
    layers = _layers(table)
    edge = (_find(layers, Dense) or [len(layers)])[0]
    while edge and isinstance(layers[edge - 1], Dropout):
        edge -= 1
    return Variant(None, _blocks(layers[:edge]), layers[edge:])


def _layers(table: Any) -> Block:
    """Flattened, with each Flax module wrapped."""
    if isinstance(table, list | tuple):
        return tuple(layer for part in table for layer in _layers(part))
    if isinstance(table, Layer):
        return (table if isinstance(table, Custom) else parse(type(table), table, type(table).__name__),)
    if isinstance(table, type) or not hasattr(table, "init_with_output"):
        raise UserError(f"A table holds layers, such as Conv(64, 3) or ReLU(), and Flax modules, not {table!r}.")

    from alexnet_jax.model.custom import wrap  # reading a weights file does not wait for Flax

    return (wrap(table),)


def _blocks(trunk: Block) -> tuple[Block, ...]:
    """Whatever comes before the first convolution belongs to its block."""
    if not (starts := _find(trunk, Conv)):
        raise UserError("A table needs a Conv before its dense layers.")
    return tuple(trunk[a:b] for a, b in pairwise([0, *starts[1:], len(trunk)]))


def build_network(model: Model, classes: int, base: Variant | None = None) -> Network:
    """The table of `model.variant`, or `base`, with the model's changes and a classifier."""
    variant = base or as_variant(model.variant)
    for name in ("filters", "kernels"):
        if len(given := getattr(model, name) or variant.blocks) != len(variant.blocks):
            raise UserError(f"--model.{name} has {len(given)} numbers, for {len(variant.blocks)} convolutions.")
    trunk = [layer for index, block in enumerate(variant.blocks) for layer in _edit_block(block, index, model)]
    if model.average_to:
        trunk = [*(layer for layer in trunk if not isinstance(layer, AverageTo)), AverageTo(model.average_to)]
    head = HEADS.get(model.head, variant.head)
    return Network(
        trunk=tuple(_edit_layer(layer, model) for layer in trunk),
        head=(*(_edit_layer(layer, model) for layer in head), Dense(classes)),
        image_size=model.image_size or variant.image_size or 224,
        loss=model.loss,
    )


def _edit_block(block: Block, index: int, model: Model) -> list[Layer]:
    start = _find(block, Conv)[0]
    conv, *rest = block[start:]
    assert isinstance(conv, Conv)

    def activation() -> int:
        return (_find(rest, ReLU | Tanh) or [len(rest)])[0]

    if model.filters:
        conv = replace(conv, filters=model.filters[index])
    if model.kernels:
        conv = replace(conv, size=model.kernels[index])
    if model.towers and index in (1, 3, 4):
        conv = replace(conv, groups=model.towers)
    if model.batch_norm is not None:
        rest = [layer for layer in rest if not isinstance(layer, BatchNorm)]
        if model.batch_norm:
            rest.insert(activation(), BatchNorm())
    if model.lrn and index < 2:
        if not _find(rest, LRN):
            rest.insert(activation() + 1, LRNS["paper"])
        rest = [x for x in rest if model.lrn != "none" or not isinstance(x, LRN)]
    return [*block[:start], conv, *rest]


def _find(layers: Sequence[Layer], kind: type | UnionType) -> list[int]:
    return [i for i, layer in enumerate(layers) if isinstance(layer, kind)]


def _edit_layer(layer: Layer, model: Model) -> Layer:
    match layer:
        case ReLU() if model.activation == "tanh":
            return Tanh()
        case Pool() if model.pooling == "plain":
            return Pool(2, 2)
        case LRN():
            return replace(LRNS[model.lrn] if model.lrn else layer, towers=model.towers or layer.towers)
        case Dropout() if model.dropout is not None:
            return Dropout(model.dropout)
        case Dense() if model.units:
            return Dense(model.units)
    return layer
