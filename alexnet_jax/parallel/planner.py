"""Which layouts and mesh shapes fit a network and a device count, best first."""

import math
from dataclasses import dataclass

from alexnet_jax.config import Mesh
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import BatchNorm, Conv, Custom, Dense, Network
from alexnet_jax.parallel.cost import Cost, Hardware, predict_cost
from alexnet_jax.parallel.layouts import LAYOUTS, Hybrid, Layout, Rounds, Towers, make_layout


@dataclass(frozen=True)
class Candidate:
    name: str
    layout: Layout

    def __str__(self) -> str:
        return f"{self.name} {self.layout.data}×{self.layout.model}"


@dataclass(frozen=True)
class Plan(Candidate):
    cost: Cost


def candidates(network: Network, requested: Mesh, devices: int, batch: int, precision: str) -> list[Candidate]:
    """Every valid layout and mesh shape that `requested` leaves open. If there is none, the error says why."""
    check_batch(batch, devices)
    if requested.model and devices % requested.model:
        raise UserError(
            f"--mesh.model {requested.model} does not divide the {devices} device(s) here. "
            f"Use one of {_divisors(devices)}, or simulate more with --fake-devices."
        )
    kinds = (
        LAYOUTS
        if requested.layout == "auto"
        else {_name(requested.layout): LAYOUTS.get(requested.layout, requested.layout)}
    )
    if not all(isinstance(kind, type) and issubclass(kind, Layout) for kind in kinds.values()):
        raise UserError(f"{_name(requested.layout)} is not a layout. Give a subclass of alexnet_jax.Hybrid or Layout.")
    if requested.update_every_round and not all(issubclass(kind, Rounds) for kind in kinds.values()):  # type: ignore[arg-type]
        raise UserError("--mesh.update-every-round needs rounds: add --mesh.layout broadcast or exchange.")
    found, objections = [], []
    for name, kind in kinds.items():
        for model in [requested.model] if requested.model else _divisors(devices)[::-1]:
            shape = devices // model, model, requested.wire or precision
            if objection := _objection(network, kind(*shape), batch // devices, requested.update_every_round):  # type: ignore[operator]
                objections.append(f"The {name} layout {objection}.")
            else:
                found.append(Candidate(name, make_layout(kind, *shape)))
    if not found:
        raise UserError(objections[0])
    # A hybrid layout that splits nothing, or `replicated` on a model axis, is plain data parallelism again.
    return [each for each in found if (each.name == "replicated") == (each.layout.model == 1)] or found


def rank(
    network: Network, requested: Mesh, devices: int, batch: int, precision: str, hardware: Hardware, accumulate: int = 1
) -> list[Plan]:
    """The candidates with their costs, the quickest first."""
    plans = []
    for each in candidates(network, requested, devices, batch, precision):
        passes = each.layout.model if requested.update_every_round else 1
        cost = predict_cost(network, each.layout, batch, precision, hardware, passes, accumulate)
        plans.append(Plan(each.name, each.layout, cost))
    return sorted(plans, key=lambda plan: plan.cost.predicted_seconds)


def compare(
    network: Network, requested: Mesh, devices: int, batch: int, precision: str, hardware: Hardware, accumulate: int = 1
) -> list[Plan]:
    """`rank`, with the plans that `requested` rules out too. Those of other layouts update once a step."""
    others = Mesh(wire=requested.wire)
    plans = (rank(network, mesh, devices, batch, precision, hardware, accumulate) for mesh in (others, requested))
    return sorted({str(plan): plan for each in plans for plan in each}.values(), key=lambda p: p.cost.predicted_seconds)


def is_pinned(plan: Plan, requested: Mesh) -> bool:
    """Whether `requested` names a layout or a model axis, and this plan has it."""
    matches = _name(requested.layout) in ("auto", plan.name)
    return (
        (requested.layout, requested.model) != ("auto", None)
        and matches
        and requested.model in (None, plan.layout.model)
    )


def _name(layout: str | type) -> str:
    return layout if isinstance(layout, str) else layout.__name__


def check_batch(batch: int, devices: int, accumulate: int = 1) -> None:
    parts = devices * accumulate
    if batch % parts:
        near = " or ".join(str(size) for size in (batch - batch % parts, batch - batch % parts + parts) if size)
        micro = f" × {accumulate} micro-batches" if accumulate > 1 else ""
        raise UserError(f"A batch of {batch} does not divide over {devices} devices{micro}. Use --batch-size {near}.")


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _objection(network: Network, layout: Layout, b: int, update_every_round: bool) -> str | None:
    k, dense = layout.model, [node for node in network.nodes if isinstance(node.layer, Dense)]
    if isinstance(layout, Towers):
        if not any(isinstance(layer, Conv) and layer.groups == 2 for layer in network.trunk):
            return "needs a grouped network: --model.variant paper or caffe, or --model.towers 2"
        if network.custom_nodes or not isinstance(network.trunk[0], Conv):
            return "cannot hold a layer of your own, or one before conv1"
        if k != 2:
            return "needs a model axis of 2, so an even number of devices"
    for node in network.head_nodes if isinstance(layout, Hybrid) else []:
        if (node in dense or node.hidden) and node.input[0] % k:
            return f"cannot split the {node.input[0]} inputs of {node.name} over {k} devices. Leave out --mesh.model"
    if isinstance(layout, Hybrid) and type(layout).hidden_product is Hybrid.hidden_product:
        return "has no hidden_product. Write one in a subclass"
    for node in (node for node in network.nodes if not isinstance(node.layer, Custom)):
        for name, shape in node.parameters.items():
            for length, axes in zip(shape, layout.spec(node, name), strict=False):
                parts = math.prod(getattr(layout, axis) for axis in ([axes] if isinstance(axes, str) else axes or ()))
                if length % parts:
                    return f"cannot split the {name} {shape} of {node.name} over {parts} devices"
    if update_every_round:
        if len(dense) == 1 or any(isinstance(layer, BatchNorm | Custom) for layer in network.head):
            return "can update every round only a head with hidden layers, and with no batch norm or layer of your own"
        if k == 1:
            return "needs two or more devices on the model axis to update in rounds"
        if b % k:
            return f"needs a batch that is a multiple of {k * k * layout.data} to update after each of {k} rounds"
    return None
