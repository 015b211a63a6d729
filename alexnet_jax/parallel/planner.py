"""Which layouts and mesh shapes fit a network and a device count, best first."""

from dataclasses import dataclass

from alexnet_jax.config import Mesh
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import BatchNorm, Conv, Dense, Network
from alexnet_jax.parallel.cost import Cost, Hardware, predict
from alexnet_jax.parallel.layouts import LAYOUTS, Hybrid, Replicated, Rounds, Towers, make_layout


@dataclass(frozen=True)
class Plan:
    name: str
    layout: Replicated
    cost: Cost

    def __str__(self) -> str:
        return f"{self.name} {self.layout.data}×{self.layout.model}"


def rank(
    network: Network, wish: Mesh, devices: int, batch: int, precision: str, hardware: Hardware, accumulate: int = 1
) -> list[Plan]:
    """Every valid plan that `wish` leaves open. If there is none, the error says why."""
    check_batch(batch, devices)
    if wish.model and devices % wish.model:
        raise UserError(
            f"--mesh.model {wish.model} does not divide the {devices} device(s) here. "
            f"Use one of {_divisors(devices)}, or simulate more with --fake-devices."
        )
    if wish.update_every_round and not issubclass(LAYOUTS.get(wish.layout, Replicated), Rounds):
        raise UserError("--mesh.update-every-round needs rounds: add --mesh.layout broadcast or exchange.")
    plans, objections = [], []
    for name, kind in LAYOUTS.items():
        for model in [wish.model] if wish.model else _divisors(devices)[::-1]:
            if wish.layout not in ("auto", name):
                continue
            layout = kind(devices // model, model, wish.wire or precision)
            if objection := _objection(network, layout, batch // devices, wish.update_every_round):
                objections.append(f"The {name} layout {objection}.")
                continue
            layout = make_layout(name, layout.data, model, layout.wire)
            passes = model if wish.update_every_round else 1
            plans.append(Plan(name, layout, predict(network, layout, batch, precision, hardware, passes, accumulate)))
    if not plans:
        raise UserError(objections[0])
    # A hybrid layout that splits nothing, or `replicated` on a model axis, is plain data parallelism again.
    distinct = [plan for plan in plans if (plan.name == "replicated") == (plan.layout.model == 1)]
    return sorted(distinct or plans, key=lambda plan: plan.cost.predicted_seconds)


def check_batch(batch: int, devices: int, accumulate: int = 1) -> None:
    parts = devices * accumulate
    if batch % parts:
        near = " or ".join(str(size) for size in (batch - batch % parts, batch - batch % parts + parts) if size)
        micro = f" × {accumulate} micro-batches" if accumulate > 1 else ""
        raise UserError(f"A batch of {batch} does not divide over {devices} devices{micro}. Use --batch-size {near}.")


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _objection(network: Network, layout: Replicated, b: int, update_every_round: bool) -> str | None:
    k, dense = layout.model, [node for node in network.nodes if isinstance(node.layer, Dense)]
    if isinstance(layout, Towers):
        if not any(isinstance(layer, Conv) and layer.groups == 2 for layer in network.trunk):
            return "needs a grouped network: --model.variant paper or caffe, or --model.towers 2"
        if k != 2:
            return "needs a model axis of 2, so an even number of devices"
    for node in dense if isinstance(layout, Hybrid) else []:
        if node.input[0] % k:
            return f"cannot split the {node.input[0]} inputs of {node.name} over {k} devices. Leave out --mesh.model"
    if update_every_round:
        if len(dense) == 1 or any(isinstance(layer, BatchNorm) for layer in network.head):
            return (
                "can update every round only a head with hidden layers and no batch norm, which needs the whole batch"
            )
        if k == 1:
            return "needs two or more devices on the model axis to update in rounds"
        if b % k:
            return f"needs a batch that is a multiple of {k * k * layout.data} to update after each of {k} rounds"
    return None
