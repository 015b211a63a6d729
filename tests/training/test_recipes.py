"""Schedules and update rules against values worked out by hand, and the built-in configs."""

import jax
import numpy as np
import pytest

from alexnet_jax.config import CONFIGS, Optimizer, Schedule, load_config, override, refuse_idle_fields, validate
from alexnet_jax.runs.settle import choose_precision, settle
from alexnet_jax.training.optimizers import optimizer_factory
from alexnet_jax.training.schedules import Plateau, make_schedule
from alexnet_jax.training.stages import plan_stages
from tests.steps import narrow


def update_rule(optimizer, rate):
    return optimizer_factory(optimizer, narrow("owt"))(rate)


def rate_factor(schedule, step, steps):
    return float(make_schedule(schedule, steps)(step))


def trajectory(optimizer, rates, layer="fc6", name="kernel"):
    """A weight that starts at 2 under a constant gradient of 1."""
    params, values = {layer: {name: np.full(1, 2.0, np.float32)}}, []
    state = update_rule(optimizer, 0).init(params)
    for rate in rates:
        updates, state = update_rule(optimizer, rate).update(jax.tree.map(np.ones_like, params), state, params)
        params = jax.tree.map(np.add, params, updates)
        values.append(params[layer][name].item())
    return values


@pytest.mark.parametrize(
    "name, expected",
    [
        ("sgd", [1.88, 1.88 - 0.01 * (0.9 * 1.2 + 1.188)]),
        ("paper", [1.88, 1.88 - 0.9 * 0.12 - 0.01 * 1.188]),  # the old velocity keeps the old rate
        ("nesterov", [1.772, 1.772 - 0.01 * (1.1772 + 0.9 * (0.9 * 1.2 + 1.1772))]),
        ("lars", [1.9998, 1.9998 - 0.9 * 0.0002 - 0.01 * 0.001 * 1.9998]),  # a thousandth of the weight's norm
        ("adamw", [1.88, 1.88 - 0.01 * 1.188]),
    ],
)
def test_update_rules(name, expected):
    assert trajectory(Optimizer(name, weight_decay=0.1), [0.1, 0.01]) == pytest.approx(expected, abs=2e-6)


def test_adam_normalises_its_decay_and_biases_have_their_own_rate_and_none():
    assert trajectory(Optimizer("adam", weight_decay=0.1), [0.1]) == pytest.approx([1.9], abs=2e-6)
    assert trajectory(Optimizer(weight_decay=0.1, bias_rate=2), [0.1], name="bias") == pytest.approx([1.8])
    assert trajectory(Optimizer(weight_decay=0.1, decay_biases=True), [0.1], name="bias") == pytest.approx([1.88])


def test_convolutions_alone_take_the_trunks_rate_and_decay():
    optimizer = Optimizer(weight_decay=0.1, trunk_rate=2, trunk_decay=3)
    assert trajectory(optimizer, [0.1], "conv1") == pytest.approx([2 - 0.2 * 1.6])
    assert trajectory(optimizer, [0.1]) == pytest.approx([1.88])


def test_muon_evens_out_the_filters_singular_values_and_leaves_dense_kernels_to_nesterov():
    rng = np.random.default_rng(0)
    grads = {"conv1": {"kernel": rng.normal(size=(3, 3, 4, 6)) * np.arange(1, 7)}, "fc6": {"kernel": np.ones((2, 2))}}
    rule = update_rule(Optimizer("muon", weight_decay=0), 1.0)
    updates, _ = jax.jit(rule.update)(grads, rule.init(grads), grads)
    assert np.linalg.cond(grads["conv1"]["kernel"].reshape(-1, 6)) > 4
    assert np.linalg.cond(updates["conv1"]["kernel"].reshape(-1, 6)) < 2
    np.testing.assert_allclose(updates["fc6"]["kernel"], -1.9)


@pytest.mark.parametrize("native, fastest", [(True, "bfloat16"), (False, "float32")])
def test_only_the_fastest_precision_depends_on_the_cpu(monkeypatch, native, fastest):
    monkeypatch.setattr("alexnet_jax.runs.settle.cpu_has_bfloat16", lambda: native)
    chosen = [choose_precision(wish) for wish in (None, "float32", "bfloat16", "fastest")]
    assert chosen == ["float32", "float32", "bfloat16", fastest]


def test_warm_up_and_decay():
    def rates(schedule, steps, *at):
        return pytest.approx([rate_factor(schedule, step, steps) for step in at])

    assert rates(Schedule("linear", warmup=0.2), 10, 0, 1, 2, 6, 9) == [0.5, 1, 1, 0.5, 0.125]
    assert rates(Schedule("linear", warmup=0.1), 10, 0, 1, 4) == [1, 1, 2 / 3]
    assert rates(Schedule("cosine"), 6, 0, 2, 3) == [1, 0.75, 0.5]
    assert rates(Schedule("steps", 0.4, (0.2, 0.5, 0.52), 0.5), 10, 2, 3, 4, 5) == [0.75, 1, 0.5, 0.125]


def test_plateaus_are_counted_as_in_pytorch():
    plateau, cuts = Plateau(), []
    for loss in [3, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1]:
        plateau = plateau.after(loss, Schedule("plateau", patience=2, max_cuts=2))
        cuts.append(plateau.cuts)
    assert cuts == [0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "name, devices, changes, rates",
    [
        ("imagenet_1gpu", 1, {}, {0: 0.01, 22: 0.01, 23: 0.0015874, 46: 0.00025198, 89: 0.00004}),
        ("imagenet_8gpu", 8, {}, {1: 0.04, 3: 0.08, 89: 0.00032}),
        ("imagenet_8gpu", 8, {"batch_size": 32}, {3: 0.0025}),
        ("imagenet_torchvision", 8, {}, {29: 0.01, 31: 0.001, 61: 0.0001}),
        ("imagenet_2012", 2, {}, {0: 0.01, 89: 0.01}),
    ],
)
def test_imagenet_rates_by_epoch(name, devices, changes, rates):
    job = settle(override(load_config(name), {"data": "synthetic"} | changes), jax.devices()[:devices])
    got = dict(zip(rates, plan_stages(job)[0].rates(job.epoch_steps * np.array(list(rates))), strict=True))
    assert got == pytest.approx(rates, rel=1e-3)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.py")), ids=lambda path: path.stem)
def test_built_in_configs_load_by_name_and_open_with_their_command(path):
    assert validate(load_config(path.stem)).name == path.stem
    refuse_idle_fields(load_config(path.stem))
    assert any(command in path.read_text().split('"""')[1] for command in ("alexnet ", "launch/train.py"))
