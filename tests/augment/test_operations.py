"""Each AutoAugment operation against Pillow, and the policies against torchvision."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from alexnet_jax.augment import operations
from alexnet_jax.augment.policies import POLICIES, auto_augment

LEVELS = np.arange(-9, 10) / 9
# At the policies' own levels a tenth of a blend's values are whole numbers, which rounding may cut either way.
OFF_TIES = 0.98765


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


PILLOW = {
    "shear_x": lambda image, level: affine(image, 1, 0.3 * level, 0, 0, 1, 0),
    "shear_y": lambda image, level: affine(image, 1, 0, 0, 0.3 * level, 1, 0),
    "translate_x": lambda image, level: affine(image, 1, 0, -int(150 / 331 * image.width * level), 0, 1, 0),
    "translate_y": lambda image, level: affine(image, 1, 0, 0, 0, 1, -int(150 / 331 * image.height * level)),
    "rotate": lambda image, level: image.rotate(30 * level),
    "brightness": lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.9 * level),
    "colour": lambda image, level: ImageEnhance.Color(image).enhance(1 + 0.9 * level),
    "contrast": lambda image, level: ImageEnhance.Contrast(image).enhance(1 + 0.9 * level),
    "sharpness": lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level),
    "posterize": lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    "solarize": lambda image, level: ImageOps.solarize(image, round(255 * (1 - abs(level)), 3)),
    "invert": lambda image, _: ImageOps.invert(image),
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
}


def pictures():
    """Noise over the whole range, a dim picture with one flat channel, and black."""
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (40, 56, 3))
    dim = random.normal((60, 120, 90), (9, 20, 0), (40, 56, 3))
    return np.stack([noise, dim, 0 * noise]).astype(np.uint8)


def at_every_level(name, levels=LEVELS):
    """(picture, level, H, W, 3)."""
    over_levels = jax.vmap(getattr(operations, name), (None, 0))
    return np.asarray(jax.jit(jax.vmap(over_levels, (0, None)))(pictures(), levels))


def assert_same(name, ours, theirs):
    assert ours.dtype == np.uint8
    difference = np.abs(ours.astype(int) - theirs)
    if name in ("shear_x", "shear_y", "rotate"):  # a point halfway between two pixels may take either
        assert difference[0].any(-1).mean() < 0.02
    elif name in ("brightness", "colour", "contrast", "sharpness", "autocontrast"):  # floats, cut to integers
        assert difference.max() <= 1 and difference[:2].mean() < 0.02
    else:
        assert difference.max() == 0


@pytest.mark.parametrize("name", PILLOW)
def test_an_operation_is_pillows(name):
    levels = LEVELS * OFF_TIES
    expected = [[PILLOW[name](Image.fromarray(picture), level) for level in levels] for picture in pictures()]
    assert_same(name, at_every_level(name, levels), np.array(expected))


def test_a_policy_applies_its_steps_in_order_with_their_chances_and_either_sign():
    policy = (
        ((operations.brightness, 1.0, 5), (operations.invert, 0.25, 0)),
        ((operations.posterize, 0.5, 9), (operations.invert, 0.0, 0)),
    )
    images, keys = jnp.full((4000, 1, 1, 3), 103, jnp.uint8), jax.random.split(jax.random.key(0), 4000)
    values, counts = np.unique(jax.jit(auto_augment, static_argnums=2)(images, keys, policy), return_counts=True)
    expected = {51: 3 / 16, 154: 3 / 16, 255 - 51: 1 / 16, 255 - 154: 1 / 16, 96: 1 / 4, 103: 1 / 4}
    assert dict(zip(values, counts / counts.sum(), strict=True)) == pytest.approx(expected, abs=0.02)


def test_the_accelerators_path_gives_the_cpus_images(monkeypatch):
    images, keys = np.tile(pictures()[:2], (20, 1, 1, 1)), jax.random.split(jax.random.key(1), 40)
    policy = tuple(tuple((op, chance, OFF_TIES * level) for op, chance, level in steps) for steps in POLICIES["cifar"])
    one_at_a_time = jax.jit(lambda: auto_augment(images, keys, policy))()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    batched = jax.shard_map(
        lambda *batch: auto_augment(*batch, policy),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
    assert (np.asarray(jax.jit(batched)(images, keys)) != np.asarray(one_at_a_time)).mean() < 0.005


TORCHVISION = """
import json, numpy as np
from PIL import Image
from torchvision.transforms import autoaugment as aa

imagenet, cifar = aa.AutoAugment(aa.AutoAugmentPolicy.IMAGENET), aa.AutoAugment(aa.AutoAugmentPolicy.CIFAR10)
json.dump({"imagenet": imagenet.policies, "cifar": cifar.policies}, open("policies.json", "w"))
pictures, nearest, results = np.load("pictures.npy"), cifar.interpolation, {}
for name, (magnitudes, signed) in cifar._augmentation_space(10, pictures.shape[1:3]).items():
    amounts = [float(magnitudes.expand(10)[abs(i)]) * (-1 if signed and i < 0 else 1) for i in range(-9, 10)]
    apply = lambda picture, amount: aa._apply_op(Image.fromarray(picture), name, amount, nearest, None)
    results[name] = np.array([[apply(picture, amount) for amount in amounts] for picture in pictures])
np.savez("results.npz", **results)
"""


@pytest.mark.torch
def test_operations_and_policies_are_torchvisions(tmp_path, run_torch):
    np.save(tmp_path / "pictures.npy", pictures())
    run_torch(TORCHVISION, tmp_path)
    results = np.load(tmp_path / "results.npz")
    spelling = {name.replace("_", "").replace("colour", "color"): name for name in PILLOW}
    assert len(results) == len(PILLOW)
    for name, theirs in results.items():
        assert_same(spelling[name.lower()], at_every_level(spelling[name.lower()]), theirs)
    for policy, pairs in json.loads((tmp_path / "policies.json").read_text()).items():
        theirs = [(spelling[name.lower()], p, m or 0) for pair in pairs for name, p, m in pair]
        assert [(op.__name__, p, m) for pair in POLICIES[policy] for op, p, m in pair] == theirs
