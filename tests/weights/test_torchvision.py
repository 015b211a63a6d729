"""The full-size network against real torchvision (oracle.py), and against values pinned from it."""

import dataclasses
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import alexnet_jax
from alexnet_jax.config import TORCHVISION_PREPROCESSING, Augment, Model, Optimizer
from alexnet_jax.model.trained import Weights
from alexnet_jax.model.variants import build_network
from alexnet_jax.ops.kernels import CPU
from alexnet_jax.weights.exports import write_weights
from alexnet_jax.weights.files import read_weights
from tests.steps import activations, forward, make_step, take_steps
from tests.weights import examples
from tests.weights.tables import snippet, write_pictures

# What PyTorch computes from examples.py. test_the_pinned_values_are_pytorchs keeps them honest.
LOGITS = [-0.041553, -0.27554, 0.7594, 0.295672, -0.36046, -0.456463, -0.376462]
LOSSES = [1.73012, 2.04324, 2.03447, 1.70624, 2.81336, 1.65809, 2.37693, 2.95669, 2.77401, 2.02957]


def assert_within(ours, theirs, share=1e-4):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * np.abs(theirs).max())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchvision")
    yield folder
    shutil.rmtree(folder)  # a gigabyte, which pytest would keep


@pytest.fixture(scope="module")
def imported(folder):
    save_file(examples.state_dict(), folder / "theirs.safetensors")
    return read_weights(folder / "theirs.safetensors")


@pytest.fixture(scope="module")
def pytorch(folder, run_torch, narrow):
    """The oracle's results. It is given photos, and an export of weights that were never imported."""
    for i, size in enumerate([(500, 375), (333, 500), (1500, 1000), (150, 101)]):
        blotches = Image.fromarray(np.random.default_rng(i).integers(0, 256, (40, 50, 3), np.uint8))
        blotches.resize(size, Image.Resampling.NEAREST).save(folder / f"{i}.jpg")
    write_weights(narrow("torchvision", filters=None, units=None), folder / "ours.safetensors")
    for i, picture in enumerate(write_pictures(folder, (301, 240))):
        (picture.parent / "photos.safetensors").symlink_to(folder / "ours.safetensors")
        if i not in (0, 9):  # a transparent one and a turned one, since each builds the whole model
            shutil.rmtree(picture.parent)
    (folder / "snippet.txt").write_text(snippet("In torchvision"))
    run_torch("from tests.weights.oracle import main; main()", folder)
    return dict(np.load(folder / "results.npz"))


def test_imported_weights_give_the_pinned_logits(imported):
    x = examples.images(224).transpose(0, 2, 3, 1)
    assert_within(jax.jit(forward, static_argnums=0)(imported.network, imported.params, {}, x)[0], LOGITS)


def test_an_export_has_torchvisions_tensors_and_reads_back(folder, imported):
    network = dataclasses.replace(imported.network, image_size=227)
    named = dataclasses.replace(imported, network=network, classes=tuple("abcdefg"))
    write_weights(named, folder / "again.safetensors")
    tensors, theirs = (load_file(folder / f"{name}.safetensors") for name in ("again", "theirs"))
    assert tensors.keys() == theirs.keys() and all(np.array_equal(tensors[key], theirs[key]) for key in theirs)
    back = read_weights(folder / "again.safetensors")
    assert dataclasses.replace(back, params={}) == dataclasses.replace(named, params={})
    assert jax.tree.all(jax.tree.map(np.array_equal, back.params, named.params))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "devices"), [("replicated", 1), ("row", 2)])
def test_ten_sgd_steps_give_the_pinned_losses(imported, layout, devices):
    optimizer = Optimizer("sgd", examples.MOMENTUM, examples.DECAY, decay_biases=True)
    network = build_network(Model("torchvision", dropout=0.0), 7)
    step = make_step(network, layout, model=devices, kernels=CPU, optimizer=optimizer, precision="float32")
    step = dataclasses.replace(step, preprocessing=TORCHVISION_PREPROCESSING, augmentation=Augment(flip=False))
    batches = [{"image": images, "label": labels.astype(np.int32)} for images, labels in examples.batches()]
    losses = [tally.loss for tally in take_steps(step, Weights(imported.params, {}), batches, examples.RATE)[1]]
    np.testing.assert_allclose(losses, LOSSES, rtol=0, atol=1e-3)


@pytest.mark.torch
def test_the_pinned_values_are_pytorchs(pytorch):
    assert_within(LOGITS, pytorch["224/20"][0], 1e-5)
    np.testing.assert_allclose(LOSSES, pytorch["losses"], rtol=0, atol=3e-4)


@pytest.mark.torch
@pytest.mark.parametrize("side", [224, 227])
def test_every_layer_gives_torchvisions_output(imported, pytorch, side):
    network = dataclasses.replace(imported.network, image_size=side)
    x = examples.images(side).transpose(0, 2, 3, 1)
    ours = jax.jit(activations, static_argnums=0)(network, imported.params, {}, x)
    for i, node in enumerate(network.nodes):
        theirs = pytorch[f"{side}/{i}"]
        if node.name == "features_dropout":  # flattened, and so in PyTorch's order
            theirs = theirs.reshape(-1, 256, 36).swapaxes(1, 2).reshape(theirs.shape)
        assert_within(ours[node.name], theirs)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("file", "photos", "direction"), [("bare.pth", "*.jpg", "imported"), ("ours.safetensors", "*/*.jpg", "exported")]
)
def test_the_same_photos_give_the_same_logits(folder, pytorch, file, photos, direction):
    assert_within(alexnet_jax.load(folder / file).logits(sorted(folder.glob(photos))), pytorch[direction])


@pytest.mark.torch
@pytest.mark.parametrize(
    ("file", "dtype", "layers"),
    [
        ("bare.pth", np.float32, 8),
        ("checkpoint.pth.tar", np.float16, 8),
        ("features.pt", np.float32, 5),
        ("module.pth", np.float32, 5),
        ("old_module.pth", np.float32, 5),
        ("channels_last.pth", ml_dtypes.bfloat16, 5),
    ],
)
def test_weights_are_taken_as_people_save_them(folder, imported, pytorch, file, dtype, layers):
    params = read_weights(folder / file).params
    expected = jax.tree.map(lambda x: x.astype(dtype), dict(list(imported.params.items())[:layers]))
    assert jax.tree.all(jax.tree.map(np.array_equal, params, expected))


@pytest.mark.torch
def test_a_real_checkpoints_class_names_are_taken(folder, pytorch):
    assert read_weights(folder / "checkpoint.pth.tar").classes == tuple("gfedcba")
