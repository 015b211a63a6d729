import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from alexnet_jax import AlexNet, Conv, Dense, ReLU
from alexnet_jax.parallel.checking import random_weights
from alexnet_jax.store.models import read_model
from alexnet_jax.training.health import Health, Window
from alexnet_jax.training.loop import Loop
from alexnet_jax.weights.exports import write_weights
from tests.steps import make_step, narrow, random_batch, take_steps
from tests.tiny import losses


@pytest.mark.parametrize(
    "change, warning",
    [
        ({}, None),
        ({"loss": math.log(10)}, "stuck at 2.30"),
        ({"alive": {"fc6": np.arange(10) < 3}}, "70% of the ReLUs are dead"),
        ({"waited": 0.8}, "waits for it 80%"),
    ],
)
def test_each_ailment_draws_one_warning(capsys, change, warning):
    health, well = Health(narrow("small", classes=10), 32), {"steps": 1, "loss": 1.0, "seconds": 1.0}
    for step in range(1, 300):
        health.observe(step, Window(**well | change))
    said = capsys.readouterr().err
    assert said.count("Warning") == said.count(warning or "Warning") == bool(warning)


def test_the_step_finds_planted_dead_units():
    network = AlexNet([Conv(4, 3), Dense(48), ReLU()], classes=5, image_size=4).network
    weights = random_weights(network)
    weights.params["fc6"]["bias"] = np.where(np.arange(48) < 12, -100, 100)
    _, (tally,) = take_steps(make_step(network), weights, [random_batch(network, 16)])
    np.testing.assert_equal(tally.alive["fc6"], np.arange(48) >= 12)


SELDOM = "--eval-every", 999, "--checkpoint-every", 999


@pytest.mark.slow
def test_the_default_initialisation_learns_where_the_papers_stalls_and_is_warned_of(train_command, tmp_path):
    flags = "--model.batch-norm", False, "--learning-rate", 0.003, "--steps", 200, "--stop-at", 150, *SELDOM
    said = train_command(tmp_path / "paper", "--model.init", "paper", *flags)
    assert said.count("the loss is stuck") == said.count("Try --model.init he") == 1
    assert "the loss is stuck" not in train_command(tmp_path / "he", *flags)
    assert np.mean(losses(tmp_path / "he")[-10:]) < 0.8 * math.log(3)


@pytest.mark.slow
def test_dead_units_are_warned_of(train_command, finished_run, tmp_path):
    trained = read_model(finished_run)
    params = trained.params | {"fc6": trained.params["fc6"] | {"bias": np.full(16, -1e3, np.float32)}}
    write_weights(replace(trained, params=params), dead := tmp_path / "dead.safetensors")
    said = train_command(tmp_path / "run", "--init", dead, "--steps", 60, "--stop-at", 55, *SELDOM)
    assert said.count("ReLUs are dead. Try a lower --learning-rate") == 1


@pytest.mark.slow
def test_running_out_of_device_memory_suggests_accumulation(train_command, tmp_path, monkeypatch):
    def exhausted(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "run", exhausted)
        assert "--accumulate 2, or use --batch-size 4" in train_command(tmp_path, status=1)
    train_command(tmp_path, "--batch-size", 4, "--accumulate", 2, "--stop-at", 1)  # the folder is not in the way
