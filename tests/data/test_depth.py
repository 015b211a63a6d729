"""Pictures of more than 8 bits: one range for a data set, and the same pixels at prediction."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from alexnet_jax.data.dataset import open_evaluation
from alexnet_jax.data.images import Unreadable, read_image
from alexnet_jax.errors import UserError
from tests.data.miniatures import classes, encoded, load, names, noise, write

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def written(values, suffix):
    """By OpenCV, which has types that Pillow cannot write. Its channels are BGR."""
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


@pytest.mark.parametrize(
    ("black", "white", "dtype", "suffix", "colour"),
    [
        (0, 1023, np.uint16, ".png", False),
        (0, 4095, np.uint16, ".tiff", False),
        (0, 65535, np.uint16, ".png", False),
        (29000, 31000, np.uint16, ".png", False),  # a thermal camera's
        (-1024, 3071, np.int16, ".tiff", False),
        (-128, 127, np.int8, ".tiff", False),
        (-2.5, 4, np.float32, ".tiff", False),
        (0, 1, np.float64, ".tiff", False),
        (0, 4095, np.uint16, ".png", True),
        (0, 4095, np.uint16, ".tiff", True),
        (0, 1, np.float32, ".tiff", True),
    ],
)
def test_one_range_serves_the_whole_data_set(tmp_path, black, white, dtype, suffix, colour):
    full = np.dstack([RAMP, RAMP.T, 1 - RAMP]) if colour else RAMP
    shares = {f"train/bright/0{suffix}": full, f"train/dark/0{suffix}": full / 2, f"val/dark/0{suffix}": full / 3}
    write(tmp_path, {name: written((black + s * (white - black)).astype(dtype), suffix) for name, s in shares.items()})
    dataset = load(tmp_path, resize=16)
    assert dataset.levels == (black, white)
    for split in dataset.splits.values():
        for index, name in enumerate(names(split)):
            expected = np.broadcast_to(255 * np.atleast_3d(shares[name]), (16, 16, 3))
            np.testing.assert_allclose(split.view(index), expected, atol=1.01)
            np.testing.assert_array_equal(read_image(tmp_path / name, levels=dataset.levels), split.view(index))


def test_scoring_uses_the_models_range_and_a_brighter_picture_changes_the_range(tmp_path):
    dim = {f"{split}/{c}/0.png": encoded((RAMP * 1000 + i).astype(np.uint16)) for i, (split, c) in enumerate(PLACES)}
    first = load(write(tmp_path, dim), resize=16)
    for levels, brightest in [(first.levels, 250), ((0, 4095), 62), (None, 4)]:
        assert open_evaluation(str(tmp_path), resize=16, levels=levels)[1].view(0).max() == brightest
    with pytest.raises(UserError, match="another black and white"):
        open_evaluation(str(first.path), resize=16, levels=(0, 4095))
    second = load(write(tmp_path, {"train/a/1.png": encoded((RAMP * 4000).astype(np.uint16))}), resize=16)
    assert (second.levels, second.splits["train"].view(0).max()) == ((0, 4095), 62)


PLACES = [("train", "a"), ("train", "b"), ("val", "a")]


def test_pictures_of_8_bits_have_no_range_and_ignore_one(tmp_path):
    assert load(write(tmp_path, classes())).levels is None
    np.testing.assert_array_equal(read_image(encoded(noise(4, 4)), levels=(0, 1023)), noise(4, 4))


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_deep_colour_from_a_file_or_from_pillow(suffix):
    file = written(noise(6, 10).astype(np.uint16) * 16, suffix)
    np.testing.assert_array_equal(read_image(file), Image.open(io.BytesIO(file)))  # without a range, as Pillow has it
    for source in (file, Image.open(io.BytesIO(file))):
        np.testing.assert_array_equal(read_image(source, levels=(0, 16 * 255)), noise(6, 10))


def test_deep_colour_is_turned_upright():
    file = written(noise(6, 10).astype(np.uint16) * 257, ".tiff")
    planar = b"\x1c\x01\x03\x00\x01\x00\x00\x00\x01\x00"  # a tag that only states its default, to put ours in place of
    turned = file.replace(planar, b"\x12\x01" + planar[2:8] + b"\x06\x00")
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(turned)))
    assert expected.size == (6, 10)
    np.testing.assert_array_equal(read_image(turned), expected)


def test_a_sound_file_that_cannot_be_decoded_is_not_called_damaged():
    jpeg = encoded(noise(8, 8), "JPEG")
    twelve_bits = jpeg.replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c")
    tiff = written(np.zeros((4, 4, 3), np.float32), ".tiff")
    planar = b"\x1c\x01\x03\x00\x01\x00\x00\x00"
    for file in (twelve_bits, tiff.replace(planar + b"\x01", planar + b"\x02"), b"\xff\x0a" + bytes(40)):  # JPEG XL
        with pytest.raises(Unreadable, match=r"unsupported kind|not in a supported"):
            read_image(file)
    with pytest.raises(Unreadable, match="damaged"):
        read_image(jpeg[:-20])
