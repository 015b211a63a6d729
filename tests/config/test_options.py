"""Every field of a config takes effect, or is refused."""

import random
from dataclasses import replace

import numpy as np
import optax
import pytest

from alexnet_jax import UserError, load_config, train
from alexnet_jax.config import Config, Model, Optimizer, Schedule, Stage, changed, flatten, refuse_idle_fields
from alexnet_jax.model.layers import AverageTo, Conv, Dense, Dropout, Pool, ReLU
from alexnet_jax.runs.resuming import WHERE_AND_HOW_OFTEN
from alexnet_jax.training.studies import STUDIES
from tests.smooth import SMOOTH
from tests.tiny import rows, write_colours

TABLE = [Conv(4, 3), ReLU(), Pool(3, 2), Conv(4, 1), AverageTo(2), Dense(8), Dropout(0.2)]
BASE = replace(SMOOTH, model=Model(TABLE, image_size=8), steps=3, eval_every=3, checkpoint_every=3)

# Other values for each field but those that say where and how often. A new field fails the test until it is here.
OTHERS = {
    **{"init": ["nowhere.pth"], "epochs": [2, 3], "steps": [2, 4], "batch_size": [4, 6], "reference_batch": [4, 6]},
    **{"learning_rate": [0.1, 0.01], "label_smoothing": [0.1, 0.2], "average": [0.5, 0.9], "ten_crop": [True]},
    **{"seed": [1, 2], "precision": ["bfloat16"], "loss": [lambda logits, batch: logits[:, 0] ** 2]},
    **{"transform": [lambda batch, key: batch | {"image": -batch["image"]}], "model.variant": [TABLE[3:]]},
    **{"model.init": ["paper", "pytorch"], "model.loss": ["logistic"], "model.activation": ["tanh"]},
    **{"model.lrn": ["paper", "convnet"], "model.pooling": ["plain"], "model.dropout": [0, 0.5]},
    **{"model.batch_norm": [True], "model.towers": [2], "model.filters": [(2, 4), (4, 2)], "model.kernels": [(1, 1)]},
    **{"model.average_to": [1, 3], "model.units": [4, 6], "model.head": ["linear"], "model.image_size": [6, 10]},
    **{"input.resize": [8, 9], "input.crop": ["center", "resized"], "input.encoding": ["jpeg"]},
    **{"input.normalize": ["imagenet"], "input.val_fraction": [0.3], "input.test_fraction": [0.3]},
    **{"input.train_per_class": [4, 5], "input.split_seed": [1, 2], "input.class_depth": [2, 3]},
    **{"input.file_column": ["a"], "input.label_column": ["a"], "input.split_column": ["a"]},
    **{"augment.flip": [False], "augment.translate": [0, 2], "augment.rotate": [10], "augment.cutout": [2, 4]},
    **{"augment.pca_noise": [0.1, 0.3], "augment.policy": ["cifar"], "optimizer.name": ["sgd", "paper", "adam"]},
    **{"optimizer.momentum": [0, 0.5], "optimizer.weight_decay": [0.1], "optimizer.decay_biases": [True]},
    **{"optimizer.bias_rate": [0, 2], "optimizer.trunk_rate": [0, 2], "optimizer.trunk_decay": [100]},
    **{"schedule.kind": ["linear", "steps"], "schedule.warmup": [0.7], "schedule.milestones": [(0.5,)]},
    **{"schedule.factor": [0.5], "schedule.patience": [0], "schedule.max_cuts": [1], "mesh.round_rate": [0.1]},
    **{"mesh.update_every_round": [True], "stages.0.share": [2], "stages.0.first_layer": ["conv2", "head"]},
    **{"stages.0.rate": [0.5, 2], "stages.0.optimizer": [Optimizer("adam")], "stages.0.cached_views": [2]},
    **{"stages.0.crop": ["center", "resized"], "class_shares": ["equal"]},
    **{"stages.0.schedule": [Schedule("constant")], "stages.0.image_size": [6], "stages.0.carry_on": [True]},
}
ON_TWO_DEVICES = {"mesh.wire": ["bfloat16"]}


def outcome(config, out):
    run = train(config, out=out)
    return (
        [row["loss"] for row in rows(run)],
        (run / "results.json").read_text(),
        (run / "model.safetensors").read_bytes(),
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    write_colours(data := tmp_path_factory.mktemp("colours"), 10)
    write_colours(data, 4, colours={"white": 250})  # so that the classes are unequal
    return replace(BASE, data=str(data)), {}


def test_every_field_is_tried():
    assert flatten(Config()).keys() - WHERE_AND_HOW_OFTEN == OTHERS.keys() | ON_TWO_DEVICES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS | ON_TWO_DEVICES)
def test_changing_a_field_changes_the_run_or_is_refused(base, tmp_path, no_report, name):
    (config, outcomes), value = base, random.Random(name).choice((OTHERS | ON_TWO_DEVICES)[name])
    config = replace(config, fake_devices=2) if name in ON_TWO_DEVICES else config
    if config.fake_devices not in outcomes:
        outcomes[config.fake_devices] = outcome(config, tmp_path / "base")
        assert outcome(config, tmp_path / "again") == outcomes[config.fake_devices]
    try:
        assert outcome(changed(config, {name: value}), tmp_path / "other") != outcomes[config.fake_devices]
    except UserError:
        assert not (tmp_path / "other").exists()


def test_a_dict_changes_only_its_fields_and_numpys_numbers_are_numbers():
    config = changed(base := load_config("quickstart"), {"model": {"dropout": np.float32(0.5)}, "seed": np.int64(3)})
    assert config == replace(base, model=replace(base.model, dropout=0.5), seed=3) and type(config.seed) is int


def test_a_change_clears_the_fields_that_it_leaves_without_effect():
    config = changed(load_config("imagenet_1gpu"), {"schedule.kind": "cosine", "steps": 5})
    assert config.schedule == Schedule() and changed(config, {"epochs": 2}).steps is None
    assert changed(config, {"init": "torchvision"}).model.variant is None
    refuse_idle_fields(changed(load_config("cifar10"), {"optimizer": optax.lion(1e-4)}))
    with pytest.raises(UserError, match=r"--stages.1.rate would have no effect, since the stage carries on"):
        refuse_idle_fields(Config(stages=(Stage(), Stage(rate=2, carry_on=True))))


@pytest.mark.parametrize("name", STUDIES)
def test_the_arms_of_a_built_in_study_are_sound_and_differ(name):
    arms = [changed(load_config("ablation"), changes) for changes in STUDIES[name].arms.values()]
    for arm in arms:
        refuse_idle_fields(arm)
        assert (arm.model.init == "paper") == (arm.input.normalize == "mean") == (arm.learning_rate == 0.01)
        assert (arm.epochs, arm.input.train_per_class, arm.model.units) == (40, None, None)  # smaller runs mislead
    assert len(set(arms)) == len(arms) > 1
    assert {arm for pair in STUDIES[name].comparisons for arm in pair} <= STUDIES[name].arms.keys()


def test_a_resume_keeps_its_precision_and_its_micro_batches(photos, tmp_path, monkeypatch, capsys):
    config = replace(SMOOTH, data=str(photos), out=str(tmp_path), precision="fastest")
    for native, stop in [(False, 2), (True, 4)]:
        monkeypatch.setattr("alexnet_jax.runs.settle.cpu_has_bfloat16", lambda native=native: native)
        train(config, stop_at=stop)
        assert "in float32" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"--accumulate 1 \(now 2\)"):
        train(config, accumulate=2)
