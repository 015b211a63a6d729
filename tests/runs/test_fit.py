"""`fit`, against plain loops and against the command."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial, wraps

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alexnet_jax
from alexnet_jax import AlexNet, AverageTo, Conv, Dense, Hybrid, Tanh, UserError, fit, load, train
from alexnet_jax.config import Augment, Config, Input, Mesh, Optimizer, Schedule, Stage
from alexnet_jax.store.folder import checkpoint_steps
from alexnet_jax.training.stages import check_functions
from tests.smooth import SMOOTH
from tests.steps import assert_close
from tests.tiny import assert_same_run, losses, rows, run_command

pytestmark = pytest.mark.usefixtures("no_report")
MODEL = AlexNet([Conv(4, 3), Tanh(), AverageTo(2), Dense(8), Tanh()], classes=3, image_size=6, initializer="pytorch")
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), np.uint8)
DATA = IMAGES, np.arange(12) % 3
PLAIN = {"batch_size": 12, "augment": Augment(flip=False), "log_every": 1, "fake_devices": 1}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The first weights of every run of MODEL, and its input."""
    model = load(
        fit(MODEL, optax.set_to_zero(), DATA, steps=1, stop_at=1, out=tmp_path_factory.mktemp("start"), **PLAIN)
    )
    return model.variables["params"], (IMAGES / 255 - model.preprocessing.mean) / model.preprocessing.std


def plain_loop(start, optimizer, steps, loss):
    """Each step's loss and parameters, on the whole data as one batch."""
    (params, x), history = start, []
    state = optimizer.init(params)
    gradient = jax.jit(jax.value_and_grad(lambda params: loss(MODEL.apply({"params": params}, np.float32(x))).mean()))
    for _ in range(steps):
        value, grads = gradient(params)
        updates, state = optimizer.update(grads, state, params)
        history.append((float(value), params := optax.apply_updates(params, updates)))
    return zip(*history, strict=True)


def test_fit_is_a_plain_loop_with_label_smoothing_and_a_moving_average(start, tmp_path):
    def smoothed(logits):
        logs = jax.nn.log_softmax(logits)
        return -0.7 * logs[np.arange(12), DATA[1]] - 0.3 * logs.mean(1)

    optimizer, seen = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(2, 1, 4), 0.9)), []
    options = {"label_smoothing": np.float64(0.3), "average": 0.25, "steps": np.int64(4), "callbacks": [seen.append]}
    run = fit(MODEL, optimizer, DATA, out=tmp_path, layout="row", **PLAIN | options | {"fake_devices": 4})
    expected, history = plain_loop(start, optimizer, 4, smoothed)
    average = start[0]
    for decay, params in zip([1 / 10, 2 / 11, 0.25, 0.25], history, strict=True):
        average = jax.tree.map(lambda old, new, decay=decay: decay * old + (1 - decay) * new, average, params)
    assert losses(run) == pytest.approx(expected, rel=1e-5) and seen == rows(run) and "learning_rate" not in seen[0]
    assert_close((trained := load(run)).variables["params"], average, 1e-5)
    np.testing.assert_allclose(
        trained.module.apply(trained.variables, np.float32(start[1])), trained.logits(IMAGES), atol=1e-5
    )


def test_a_grain_sets_keys_reach_the_loss_and_a_schedule_gives_the_rate(start, tmp_path):
    def weighted(logits, batch):
        return batch["weight"] * optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])

    data = grain.MapDataset.range(12).map(lambda i: {"image": IMAGES[i], "label": i % 3, "weight": i / 6})
    schedule, val = optax.linear_schedule(0.5, 0.1, 2), (255 - IMAGES[:5], DATA[1][:5])
    run = fit(MODEL, optax.sgd, data, val=val, loss=weighted, schedule=schedule, steps=3, out=tmp_path, **PLAIN)
    batch = {"weight": np.arange(12) / 6, "label": DATA[1]}
    assert losses(run) == pytest.approx(
        next(plain_loop(start, optax.sgd(schedule), 3, partial(weighted, batch=batch))), rel=1e-5
    )
    assert [row["learning_rate"] for row in rows(run)] == pytest.approx([0.5, 0.3, 0.1])
    assert json.loads((run / "results.json").read_text())["scores"]["val"]["count"] == 5


@pytest.mark.parametrize("normalize", ["data", "imagenet", "mean"])
def test_the_network_gets_its_input_normalised_as_asked(tmp_path, normalize):
    def squared_input(logits, batch):
        return 0 * logits[:, 0] + (batch["image"] ** 2).mean((1, 2, 3))

    pixels = IMAGES / 255
    mean, std = {
        "data": (pixels.mean((0, 1, 2)), pixels.std((0, 1, 2))),
        "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        "mean": (pixels.mean((0, 1, 2)), 1 / 255),
    }[normalize]
    run = fit(
        MODEL, optax.sgd(0), DATA, loss=squared_input, input=Input(normalize=normalize), steps=1, out=tmp_path, **PLAIN
    )
    assert losses(run) == pytest.approx([(((pixels - mean) / std) ** 2).mean()], rel=1e-4)


def test_cached_features_give_the_losses_of_the_frozen_trunk(tmp_path):
    cached, uncached = (
        fit(
            MODEL,
            optax.adam(0.05),
            DATA,
            stages=[Stage(first_layer="head", cached_views=views)],
            steps=8,
            out=tmp_path / str(views),
            **PLAIN,
        )
        for views in (1, 0)
    )
    assert losses(cached) == pytest.approx(losses(uncached), rel=3e-3) and losses(cached) != losses(uncached)
    assert losses(cached)[-1] < 0.95 * losses(cached)[0]


def test_a_stage_that_carries_on_is_one_with_the_stage_before_and_may_have_smaller_images(tmp_path):
    def run(name, *stages):
        seen = set()
        options = {"learning_rate": 0.05, "steps": 6, "average": 0.5, "stages": stages} | PLAIN
        run = fit(
            MODEL,
            optax.adam,
            DATA,
            transform=lambda b, _: seen.add(b["image"].shape[1]) or b,
            out=tmp_path / name,
            **options,
        )
        return run, seen

    (one, _), (two, _) = run("one", Stage()), run("two", Stage(), Stage(carry_on=True))
    assert losses(two) == losses(one)
    np.testing.assert_equal(load(two).variables, load(one).variables)
    growing, sizes = run("growing", Stage(image_size=4), Stage(carry_on=True))
    assert sizes == {4, 6} and losses(growing)[0] != losses(one)[0]
    assert [row["learning_rate"] for row in rows(growing)] == [row["learning_rate"] for row in rows(one)]


def test_ten_crops_and_updates_every_round_through_train(photos, smooth_run, tmp_path):
    model = replace(SMOOTH.model, batch_norm=False)
    config = replace(SMOOTH, model=model, data=str(photos), fake_devices=2, ten_crop=True, optimizer=Optimizer("adam"))
    once, rounds = (
        train(config, out=tmp_path / str(each), mesh=Mesh("exchange", 2, None, each)) for each in (False, True)
    )
    assert [row["learning_rate"] for row in rows(rounds)] == [row["learning_rate"] for row in rows(once)]
    assert losses(rounds) != pytest.approx(losses(once), rel=1e-3)
    scores = json.loads((rounds / "results.json").read_text())["scores"]
    separately = alexnet_jax.evaluate([load(rounds)], str(photos), ten_crop=True).scores
    assert scores["val, ten crops"]["loss"] == pytest.approx(separately.loss, rel=1e-4) != scores["val"]["loss"]
    with pytest.raises(UserError, match="would have other rounds"):
        train(config, out=rounds, mesh=Mesh("broadcast", 2, None, True))


@pytest.mark.slow
def test_quickstart_and_finetune_are_rebuilt_from_public_names(alexnet, photos, finished_run, tmp_path):
    def kernels(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    model = AlexNet("small", filters=(32, 64, 96, 96, 64), units=384)
    rate = optax.join_schedules([optax.linear_schedule(0.08 / 28, 0.08, 27), optax.linear_schedule(0.08, 0, 160)], [28])
    optimizer = optax.chain(optax.add_decayed_weights(5e-4, kernels), optax.sgd(rate, 0.9, nesterov=True))
    options = {"fake_devices": 2, "log_every": 1, "stop_at": 4}
    ours = fit(
        model,
        optimizer,
        "shapes",
        epochs=3,
        batch_size=96,
        augment=Augment(translate=2),
        layout="row",
        out=tmp_path / "fit",
        **options,
    )
    flags = "--fake-devices", 2, "--log-every", 1, "--out"
    alexnet("train", "--config", "quickstart", "--stop-at", 4, *flags, tmp_path / "command")
    assert losses(ours) == pytest.approx(losses(tmp_path / "command"), rel=1e-4)

    recipe = alexnet_jax.load_config("finetune")
    fields = {name: getattr(recipe, name) for name in vars(recipe) if name not in ("model", "optimizer", "data")}
    fields |= {"init": finished_run, "fake_devices": 2, "log_every": 1, "out": tmp_path / "tuned"}
    ours = fit(AlexNet(head="auto"), recipe.optimizer, photos, **fields)
    alexnet("train", "--config", "finetune", "--data", photos, "--init", finished_run, *flags, tmp_path / "finetune")
    assert_same_run(ours, tmp_path / "finetune")


KILLED = """
import os, sys, flax.linen as nn, jax.numpy as jnp, numpy as np, optax
from alexnet_jax import *

def kill(row):
    if row["step"] == int(sys.argv[2]):
        os.kill(os.getpid(), 9)

images = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
model = AlexNet([Conv(4, 3), nn.BatchNorm(), ReLU(), Dense(8), nn.Dropout(0.2)], classes=4, image_size=6)
lion = optax.lion(optax.cosine_decay_schedule(0.01, 12), mu_dtype=jnp.bfloat16)
optimizer = optax.apply_if_finite(optax.chain(optax.add_noise(0.01, 0.5, 0), lion), 3)
fit(model, optimizer, (images, np.arange(20) % 4), steps=12, batch_size=8, out=sys.argv[1], layout="row",
    fake_devices=2, log_every=1, checkpoint_every=2, callbacks=[kill])
"""


@pytest.mark.slow
def test_a_fit_that_is_killed_and_called_again_ends_as_an_unbroken_one(tmp_path):
    def script(out, kill_at):
        return subprocess.run(
            [sys.executable, "-c", KILLED, tmp_path / out, str(kill_at)], capture_output=True, text=True
        )

    assert script("broken", 9).returncode == -9
    for done in (script("whole", 0), resumed := script("broken", 0)):
        assert done.returncode == 0, done.stderr
    assert "Resuming at step" in resumed.stderr
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_pack_is_a_source_for_grain(photos, smooth_run, tmp_path):
    splits = alexnet_jax.prepare_data(SMOOTH, str(photos)).splits
    data, val = (grain.MapDataset.source(splits[name]) for name in ("train", "val"))
    options = {name: value for name, value in vars(SMOOTH).items() if name not in ("model", "optimizer", "data")}
    run = fit(AlexNet.from_config(SMOOTH.model), SMOOTH.optimizer, data, val=val, **options | {"out": tmp_path})
    assert losses(run) == pytest.approx(losses(smooth_run), rel=1e-5)


def test_a_table_takes_the_size_of_images_in_memory(tmp_path):
    run = fit(MODEL.clone(image_size=None), optax.sgd(0.1), DATA, steps=1, out=tmp_path, **PLAIN)
    assert load(run).network == MODEL.network


def test_a_callbacks_error_is_raised_after_saving(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(MODEL, optax.sgd(0.1), DATA, steps=9, out=tmp_path, callbacks=[lambda row: 1 / (row["step"] - 4)], **PLAIN)
    assert checkpoint_steps(tmp_path) == [4] and len(losses(tmp_path)) == 4
    for other in (optax.sgd(np.float32(0.2)), optax.adam(0.1)):
        with pytest.raises(UserError, match=r"--optimizer chain\(.*-0.1"):
            fit(MODEL, other, DATA, steps=9, out=tmp_path, **PLAIN)
    with pytest.raises(UserError, match="other images"):
        fit(MODEL, optax.sgd(0.1), (IMAGES[::-1], DATA[1]), steps=9, out=tmp_path, **PLAIN)


OWN = """
from dataclasses import replace
import flax.linen as nn, jax, optax
from alexnet_jax import AverageTo, Conv, Dense, Tanh
from alexnet_jax.config import Mesh, Model, Schedule
from alexnet_jax.parallel.layouts import ByRow
from tests.smooth import SMOOTH

class Mine(ByRow):
    pass

def noisy(batch, key):
    return batch | {"image": batch["image"] + 0.1 * jax.random.normal(key, batch["image"].shape)}

def squared(logits, batch):
    return ((logits - jax.nn.one_hot(batch["label"], 3)) ** 2).sum(1)

def get_config():
    model = Model([Conv(4, 3), nn.LayerNorm(), AverageTo(2), Dense(8), Tanh()], image_size=8)
    own = dict(optimizer=optax.sgd(0.1, 0.9), loss=squared, transform=noisy, mesh=Mesh(Mine), model=model)
    return replace(SMOOTH, learning_rate=0.01, schedule=Schedule(), **own)
"""


@pytest.mark.slow
def test_a_config_file_with_a_users_objects_gives_the_same_losses_in_two_processes(alexnet, photos, tmp_path):
    (config := tmp_path / "own.py").write_text(OWN)
    said = run_command(photos, tmp_path / "two", "--config", config, "--processes", 2, "--seed", 1)
    flags = "train", "--config", config, "--data", photos, "--seed", 1, "--out", tmp_path / "one"
    alexnet(*flags, "--mesh.layout", "replicated")
    assert "model 2, layout Mine" in said and losses(tmp_path / "two") == pytest.approx(
        losses(tmp_path / "one"), rel=1e-5
    )
    assert json.loads((tmp_path / "two" / "config.json").read_text())["loss"] == {"python": "squared"}
    assert "has its own optimizer" in alexnet(*flags, "--optimizer.momentum", 0.5, status=1)
    assert "has a learning rate of its own" in alexnet(*flags[:-1], tmp_path / "new", "--learning-rate", 1, status=1)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"optimizer": optax.lbfgs()}, "needs more than a step's gradients and loss.*value_fn"),
        ({"optimizer": "lion"}, "must be a config.Optimizer, or an optax optimizer"),
        ({"model": nn.Dense(3)}, "Put your own modules in its table"),
        ({"model": MODEL.clone(classes=2)}, "the label 2"),
        ({"loss": lambda logits, batch: logits}, "a number for each example"),
        ({"transform": lambda batch, key: batch["image"]}, "must return the batch"),
        ({"loss": lambda logits, batch: jnp.log(-1 - logits[:, 0] ** 2)}, "The loss is nan at step 1"),
        ({"mesh": Mesh("exchange", 2, None, True), "fake_devices": 2}, "needs a built-in optimizer"),
        ({"optimizer": optax.sgd, "schedule": Schedule("plateau")}, "watches validation images, and there are none"),
        ({"input": Input(val_fraction=0.2)}, "no effect on data in memory"),
        ({"loss": optax.softmax_cross_entropy_with_integer_labels}, "take labels, not the batch"),
        ({"loss": lambda logits: logits}, r"loss\(logits, batch\)"),
        ({"transform": lambda batch: batch}, r"transform\(batch, key\)"),
        ({"callbacks": [lambda step, row: None]}, r"callback\(row\)"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "two sets of parameters"),
        ({"layout": Hybrid}, "has no hidden_product"),
        ({"layout": dict}, "dict is not a layout"),
        ({"processes": 2}, "give `train` a Config"),
        ({"stpes": 3}, "no field stpes"),
    ],
)
def test_mistakes_get_one_line(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fit(
            **{"model": MODEL, "optimizer": optax.sgd(0.1), "data": DATA, "steps": 2, "out": tmp_path} | PLAIN | changes
        )


def test_an_adapter_that_wraps_one_of_optaxs_losses_is_not_taken_for_it():
    theirs = optax.softmax_cross_entropy_with_integer_labels
    check_functions(Config(loss=wraps(theirs)(lambda logits, batch: theirs(logits, batch["label"]))))
    with pytest.raises(UserError, match="take labels"):
        check_functions(Config(loss=partial(theirs, axis=-1)))


@pytest.mark.parametrize("inside", [True, False], ids=["in the optimizer", "as the schedule"])
def test_a_run_is_extended_with_a_longer_schedule_of_ones_own(tmp_path, inside):
    def run(steps, momentum=0.9, **options):
        schedule, sgd = optax.cosine_decay_schedule(0.1, steps), partial(optax.sgd, momentum=momentum)
        optimizer, own = (sgd(schedule), {}) if inside else (sgd, {"schedule": schedule})
        return load(fit(MODEL, optimizer, DATA, steps=steps, out=tmp_path, **PLAIN | own | options)).variables["params"]

    before = run(3)
    with pytest.raises(UserError, match="add --extend"):
        run(6)
    with pytest.raises(UserError, match="--optimizer"):
        run(6, momentum=0.5, extend=True)
    assert np.abs(run(6, extend=True)["fc8"]["kernel"] - before["fc8"]["kernel"]).max() > 1e-4
