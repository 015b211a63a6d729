"""What one step costs a device under a layout: bytes sent, memory and time. Nothing here needs the devices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from jax import P

from alexnet_jax.model.layers import CLASSIFIER, LRN, BatchNorm, Conv, Custom, Dense, Network, Node
from alexnet_jax.ops.reference import REACH
from alexnet_jax.parallel.layouts import LAYOUTS, Broadcast, ByRow, Hybrid, Layout, Rounds, Towers
from alexnet_jax.parallel.traced import collectives

BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Hardware:
    """Rates that one device sustains."""

    float32_tflops: float = field(metadata={"help": "TFLOP/s in float32"})
    bfloat16_tflops: float = field(metadata={"help": "TFLOP/s in bfloat16"})
    memory_gbytes: float = field(metadata={"help": "GB/s to its own memory"})
    link_gbytes: float = field(metadata={"help": "GB/s that it sends inside a host"})
    network_gbytes: float = field(metadata={"help": "GB/s that a whole host sends to others"})
    latency_us: float = field(metadata={"help": "microseconds that a collective takes to start"})
    per_host: int = field(metadata={"help": "devices in a host"})
    capacity_gbytes: float = field(metadata={"help": "GB of memory"})
    cores: int = field(metadata={"help": "host cores for each device"})


# An H100's bfloat16 and memory rates are fitted to steps timed on one (docs/performance.md). All other GPU figures are
# assumptions: about half of the data sheets' arithmetic and three quarters of their bandwidths. The CPU's arithmetic
# is one core's, counted as if convolved directly.
HARDWARE = {
    "h100-nvlink": Hardware(35, 490, 1800, 340, 300, 15, 8, 80, 16),
    "h100-ethernet": Hardware(35, 490, 1800, 340, 2.5, 15, 8, 80, 16),  # 25 Gbit/s between hosts
    "pcie": Hardware(40, 80, 750, 12, 1, 30, 4, 24, 8),  # RTX 4090s through the host, 10 Gbit/s between hosts
    "cpu": Hardware(0.35, 0.35, 15, 1.5, 0.12, 5000, 64, 2, 1),  # a Gloo collective stalls for milliseconds
}
# How often a step reads or writes each weight (two products and an update), and each value that LRN normalises.
WEIGHT_PASSES, LRN_PASSES = 8, 9


@dataclass(frozen=True)
class Transfer:
    bytes: float  # sent by the average device, with ring algorithms
    axes: tuple[str, ...]
    calls: int = 2  # forward and backward
    slowness: float = 1  # more where some links idle while others work


@dataclass(frozen=True)
class Cost:
    bytes_sent_per_device: int
    memory_per_device: int
    predicted_seconds: float

    @property
    def reserved_bytes(self) -> int:
        """What to keep free for the step: twice its memory, for Adam, an average, the best weights and scratch."""
        return 2 * self.memory_per_device


def predict_cost(
    network: Network,
    layout: Layout,
    batch: int,
    precision: str,
    hardware: Hardware,
    passes: int = 1,
    accumulate: int = 1,
) -> Cost:
    """With every layer training under SGD, and no transfer hidden behind arithmetic.

    `passes` is how often a step updates the dense layers. Each of `accumulate` micro-batches sums its gradients.
    """
    b = batch // (layout.data * layout.model)
    if type(layout) in LAYOUTS.values():  # by formula: every run ranks them all, and a trace takes a second
        transfers = [*_activations(network, layout, b), *accumulate * list(_gradients(network, layout, passes))]
    else:
        traced = collectives(network, layout, batch // accumulate, precision)
        transfers = accumulate * [Transfer(sent, axes, calls=1) for sent, axes in traced]
    state = 4 * sum(size * updates for _, size, _, updates in _parameters(network, layout, passes))
    weights = 4 * sum(size for _, size, _, _ in _parameters(network, layout, passes))
    maps = BYTES[precision] * (b / accumulate) * sum(math.prod(node.output) for node in network.nodes)
    flops = 6 * b * sum(node.multiplications for node in network.nodes)
    seconds = flops / (1e12 * getattr(hardware, f"{precision}_tflops"))
    normalised = BYTES[precision] * b * sum(math.prod(n.output) for n in network.nodes if isinstance(n.layer, LRN))
    seconds += (WEIGHT_PASSES * state + LRN_PASSES * normalised) / (1e9 * hardware.memory_gbytes)
    for transfer in transfers:
        seconds += transfer.bytes * transfer.slowness / _bandwidth(transfer.axes, layout, hardware)
        seconds += transfer.calls * hardware.latency_us * 1e-6 if transfer.bytes else 0
    return Cost(round(sum(t.bytes for t in transfers)), round(3 * weights + maps), seconds)


def _bandwidth(axes: tuple[str, ...], layout: Layout, hardware: Hardware) -> float:
    span = layout.model * (layout.data if "data" in axes else 1)
    if span <= hardware.per_host:
        return 1e9 * hardware.link_gbytes
    rings = 1 if "model" in axes else min(layout.model, hardware.per_host)  # which share a host's network
    return 1e9 * min(hardware.link_gbytes, hardware.network_gbytes / rings)


def _parameters(network: Network, layout: Layout, passes: int) -> Iterator[tuple[Node, float, tuple[str, ...], int]]:
    """Each array's layer, its size on a device, the axes that repeat it, and its updates in a step."""
    for node in network.nodes:
        for name, shape in node.parameters.items():
            spec = P() if isinstance(node.layer, Custom) else layout.spec(node, name)
            size = math.prod(shape) / math.prod(getattr(layout, axis) for axis in ("data", "model") if axis in spec)
            yield node, size, layout.copies(spec), passes if node.in_head else 1


def _gradients(network: Network, layout: Layout, passes: int) -> Iterator[Transfer]:
    """One all-reduce for each set of axes, as XLA combines them."""
    totals: dict[tuple[str, ...], float] = {}
    for node, size, axes, updates in _parameters(network, layout, passes):
        width = BYTES[layout.wire] if not node.in_head else 4
        width += 8 if isinstance(node.layer, BatchNorm) else 0  # its statistics, forward and backward
        totals[axes] = totals.get(axes, 0) + size * width * updates
    for axes, total in totals.items():
        devices = math.prod(getattr(layout, axis) for axis in axes)
        yield Transfer(2 * total * (devices - 1) / devices, axes, calls=passes)


def _activations(network: Network, layout: Layout, b: int) -> Iterator[Transfer]:
    """Each collective of layouts.py, with its mirror image in the backward pass."""
    if not isinstance(layout, Hybrid):
        return
    k, n = layout.model, layout.model * b

    def moved(values: float, calls: int = 1, slowness: float = 1) -> Transfer:
        """A gather to `values`, or a scatter or all-to-all of them."""
        return Transfer(2 * values * BYTES[layout.wire] * (k - 1) / k, ("model",), 2 * calls, slowness)

    if isinstance(layout, Towers):
        for node in network.trunk_nodes[1:]:
            if isinstance(node.layer, Conv) and node.layer.groups == 1:
                yield moved(n * math.prod(node.input))
            if isinstance(node.layer, LRN) and node.layer.towers == 1:
                yield moved(n * math.prod(node.input[:2]) * 2 * REACH, calls=2)
    for index, node in enumerate(node for node in network.head_nodes if isinstance(node.layer, Dense)):
        inputs, units = node.parameters["kernel"]
        by_rows = isinstance(layout, ByRow) or node.name == CLASSIFIER
        if by_rows:
            yield moved(n * units)
        if index == 0 and by_rows and not isinstance(layout, Towers):
            yield moved(b * inputs)
        elif index == 0 and isinstance(layout, Broadcast):
            hops = (k - 1).bit_length()
            yield moved(n * inputs, calls=k * hops, slowness=k * hops / max(k - 1, 1))
        elif index == 0 and isinstance(layout, Rounds):
            yield moved(n * inputs, calls=len(layout.schedule(b)))
        elif index == 0 or not by_rows:
            yield moved(n * inputs)
