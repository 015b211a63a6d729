import math
import time

import jax
import numpy as np
import pytest

from alexnet_jax import UserError, train
from alexnet_jax.config import override
from alexnet_jax.data.pack import Split
from alexnet_jax.training.health import Health, Window
from alexnet_jax.training.loop import Loop
from tests.steps import arguments, make_step, narrow
from tests.tiny import TINY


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
    step = make_step(narrow("paper", dropout=0))
    state, *rest = arguments(step, 16)
    state.weights.params["fc6"]["bias"] = np.where(np.arange(48) < 12, -1e3, 1e3).astype(np.float32) / 100
    np.testing.assert_equal(np.asarray(step.jitted(state, *rest)[1].alive["fc6"]), np.arange(48) >= 12)


@pytest.mark.slow
def test_the_papers_initialisation_stalls_and_is_warned_of(photos, tmp_path, capsys):
    config = override(TINY, {"model.init": "paper", "model.batch_norm": False, "learning_rate": 0.003})
    train(config, data=photos, out=tmp_path, steps=200, stop_at=150, eval_every=999, checkpoint_every=999)
    assert capsys.readouterr().err.count("the loss is stuck") == 1


def test_slow_input_is_warned_of(photos, tmp_path, capsys, monkeypatch):
    real = Split.stored
    monkeypatch.setattr(Split, "stored", lambda *args: time.sleep(0.005) or real(*args))
    train(TINY, data=photos, out=tmp_path, workers=1, stop_at=30, eval_every=999, checkpoint_every=999)
    assert "input is the limit" in capsys.readouterr().err


@pytest.mark.slow
def test_running_out_of_device_memory_suggests_accumulation(photos, tmp_path, monkeypatch):
    def exhausted(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="--accumulate 2, or use --batch-size 4"):
        patch.setattr(Loop, "run", exhausted)
        train(TINY, data=photos, out=tmp_path)
    train(TINY, data=photos, out=tmp_path, batch_size=4, accumulate=2, stop_at=1)  # the folder is not in the way
