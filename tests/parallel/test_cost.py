"""The planner against the collectives that the compiler really emits."""

import math
import re

import pytest

from alexnet_jax.config import Mesh, Model
from alexnet_jax.errors import UserError
from alexnet_jax.model.variants import build_network
from alexnet_jax.parallel.cost import HARDWARE, predict_cost
from alexnet_jax.parallel.planner import rank
from tests.steps import make_step, narrow, trace

H100 = HARDWARE["h100-nvlink"]
WIDTHS = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "pred": 1, "i1": 1, "u8": 1}
SHARES = {
    "all-reduce": lambda k: 2,
    "all-gather": lambda k: 1,
    "all-to-all": lambda k: 1,
    "reduce-scatter": lambda k: k,
}


def collectives(hlo, devices):
    """(operation, result shapes, bytes sent by the average device with ring algorithms)."""
    pattern = rf"= (.*?) ({'|'.join(SHARES)}|collective-permute)\((.*)"
    for results, operation, rest in re.findall(pattern, hlo):
        arrays = [(t, tuple(map(int, re.findall(r"\d+", d)))) for t, d in re.findall(r"(\w+)\[([\d,]*)\]", results)]
        size = sum(WIDTHS[kind] * math.prod(shape) for kind, shape in arrays)
        if operation == "collective-permute":
            sent = size * re.search(r"source_target_pairs=\{(.*?\})\}", rest)[1].count("{") / devices
        else:
            k = group_size(rest)
            sent = size * SHARES[operation](k) * (k - 1) / k
        yield operation, [shape for _, shape in arrays], sent


def group_size(attributes):
    """HLO lists replica groups, or gives their grid, or names the axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", attributes):
        return listed[1].count(",") + 1
    if grid := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(grid[1])
    sizes, axes = re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes).groups()
    return math.prod(int(size) for name, size in re.findall(r"('\w+')=(\d+)", sizes) if name in axes)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "variant, layout, mesh",
    [
        ("owt", "replicated", (8, 1)),
        ("owt", "row", (1, 8)),
        ("owt_bn", "column", (2, 4)),
        ("owt", "broadcast", (2, 4)),
        ("paper", "exchange", (1, 8)),
        ("caffe", "towers", (4, 2)),
    ],
    ids=str,
)
def test_planned_bytes_are_the_compiled_steps_and_nothing_big_is_gathered(variant, layout, mesh, precision):
    network, batch = build_network(Model(variant), 1000), 1024
    step = make_step(network, layout, *mesh, precision=precision)
    lowered = trace(step, batch).lower()
    # The CPU's compiler widens bfloat16 collectives, so those are counted before it has seen them.
    found = list(collectives(lowered.compile().as_text() if precision == "float32" else lowered.as_text("hlo"), 8))
    planned = predict_cost(network, step.sharded.layout, batch, precision, H100).bytes_sent_per_device
    assert planned == pytest.approx(sum(sent for *_, sent in found), rel=0.02)
    unknown = type("Unknown", (type(step.sharded.layout),), {})(*mesh, precision)  # a user's is read from its program
    assert predict_cost(network, unknown, batch, precision, H100).bytes_sent_per_device == pytest.approx(
        planned, rel=0.02
    )
    gathered = [shape for operation, shapes, _ in found if operation == "all-gather" for shape in shapes]
    assert not any(shape[-1] == 3 or shape in [(9216, 4096), (4096, 4096), (4096, 1000)] for shape in gathered)


def test_each_device_does_an_eighth_of_the_grouped_trunks_work():
    network = narrow("paper", classes=10, units=8)
    steps = (make_step(network, "row", 1, k, precision="float32") for k in (1, 8))
    one, eight = (trace(step, 64).lower().compile().cost_analysis()["flops"] for step in steps)
    assert eight == pytest.approx(one / 8, rel=0.05)


@pytest.mark.parametrize(
    "variant, batch, timed", [("torchvision", 1024, 101_800), ("owt", 1024, 76_000), ("torchvision", 128, 57_600)]
)
def test_one_h100_is_predicted_as_it_was_timed(variant, batch, timed):
    (plan,) = rank(build_network(Model(variant), 1000), Mesh(), 1, batch, "bfloat16", H100)
    assert batch / plan.cost.predicted_seconds == pytest.approx(timed, rel=0.05)


@pytest.mark.parametrize("precision, megabytes", [("float32", 95), ("bfloat16", 60)])
def test_the_best_plan_for_eight_devices(precision, megabytes):
    plans = rank(build_network(Model("owt"), 1000), Mesh(), 8, 1024, precision, H100)
    assert plans[0].cost.bytes_sent_per_device <= megabytes * 1e6
    assert plans[-1].name == "replicated"


@pytest.mark.parametrize("devices, meshes", [(3, {(3, 1)}), (6, {(6, 1), (3, 2)})])
def test_awkward_device_counts_get_meshes_that_divide(devices, meshes):
    plans = rank(build_network(Model("paper"), 1000), Mesh(), devices, 96, "float32", H100)
    assert {(plan.layout.data, plan.layout.model) for plan in plans} == meshes


@pytest.mark.parametrize(
    "model, wish, batch, message",
    [
        (Model(), Mesh(), 30, "--batch-size 28 or 32"),
        (Model(), Mesh(model=3), 32, "does not divide the 4"),
        (Model(), Mesh("towers"), 32, "needs a grouped network"),
        (Model("paper"), Mesh("towers", model=4), 32, "model axis of 2"),
        (Model(head="bottleneck"), Mesh("exchange", update_every_round=True), 32, "batch norm"),
        (Model(), Mesh("exchange", update_every_round=True), 4, "multiple of 16"),
        (Model(), Mesh("row", update_every_round=True), 32, "broadcast or exchange"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_reason(model, wish, batch, message):
    with pytest.raises(UserError, match=message):
        rank(build_network(model, 10), wish, 4, batch, "float32", H100)
