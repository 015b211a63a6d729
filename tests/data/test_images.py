import io
import os
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from alexnet_jax.data.images import evaluation_view, find_pictures, read_image
from alexnet_jax.data.names import display_name, imagenet_classes
from alexnet_jax.errors import UserError
from tests.data.miniatures import encoded, noise, picture, write

RED = Image.new("RGB", (16, 16), (255, 0, 0))


def colour(source):
    image = read_image(source)
    assert image.mode == "RGB"
    return np.asarray(image).mean((0, 1))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", kind) for kind in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")]
    + [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("RGBA", "PNG"), ("YCbCr", "JPEG"), ("LAB", "TIFF")],
)
def test_red_is_red_in_every_format_and_mode(mode, kind):
    np.testing.assert_allclose(colour(encoded(RED.convert(mode), kind)), (255, 0, 0), atol=8)


def test_a_phones_heic_is_read_upright():
    """The file is stored 32 wide and 16 high, red on the left, and tagged to be turned clockwise."""
    image = np.asarray(read_image(Path(__file__).parent / "fixtures/sideways.heic"))
    assert image.shape == (32, 16, 3)
    np.testing.assert_allclose([image[4, 8], image[28, 8]], [(255, 0, 0), (0, 0, 255)], atol=12)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (np.uint8(100), "JPEG"),
        (np.uint16(25700), "PNG"),
        (np.uint16(25700), "TIFF"),
        (np.uint16(25700), "PPM"),
        (np.float32(100 / 255), "TIFF"),
    ],
)
def test_grey_of_any_depth_keeps_its_level(value, kind):
    np.testing.assert_allclose(colour(encoded(np.full((8, 8), value), kind)), 100, atol=1)


def test_transparency_goes_on_white():
    assert colour(encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))).tolist() == [255] * 3
    assert colour(encoded(Image.new("LA", (4, 4), (0, 51)))).tolist() == [204] * 3
    assert colour(encoded(RED.convert("P"), transparency=RED.convert("P").getpixel((0, 0)))).tolist() == [255] * 3
    assert colour(encoded(RED, transparency=(255, 0, 0))).tolist() == [255] * 3


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_exactly_once(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = encoded(noise(6, 10), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert expected.size == ((6, 10) if orientation > 4 else (10, 6))
    for source in (file, Image.open(io.BytesIO(file)), read_image(file)):
        np.testing.assert_array_equal(read_image(source), expected)


def test_damaged_metadata_does_not_hide_a_picture():
    np.testing.assert_allclose(colour(encoded(RED, exif=b"Exif\0\0nonsense")), (255, 0, 0))


def test_a_png_with_a_long_editing_history():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 2**22, zip=True)
    np.testing.assert_allclose(colour(encoded(RED, pnginfo=notes)), (255, 0, 0))


def test_importing_and_reading_leave_pillows_settings_as_they_were():
    script = """import sys, warnings, numpy
from PIL import Image, PngImagePlugin
Image.init()
settings = lambda: (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, list(Image.OPEN), list(warnings.filters))
before = settings()
from alexnet_jax.data.images import read_image
read_image(sys.argv[1])
assert settings() == before"""
    heic = Path(__file__).parent / "fixtures/sideways.heic"
    subprocess.run([sys.executable, "-c", script, heic], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "GIF"])
def test_the_callers_limit_on_pixels_is_not_ours(monkeypatch, kind):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(encoded(RED, kind)).size == (16, 16) and Image.MAX_IMAGE_PIXELS == 10


def test_arrays():
    array = noise(4, 5)
    np.testing.assert_array_equal(read_image(array), array)
    np.testing.assert_array_equal(read_image(array[..., :1]), array[..., [0, 0, 0]])
    for wrong in (array / 255, array[None], array.transpose(2, 0, 1), array[:0], array[0, 0], 7):
        with pytest.raises(UserError, match="uint8"):
            read_image(wrong)


@pytest.mark.parametrize("share", [0, 0.5, None])
def test_an_unreadable_file_is_named(tmp_path, share):
    whole = encoded(noise(64, 64), "JPEG")
    if share is not None:
        write(tmp_path, {"bad.jpg": whole[: int(share * len(whole))]})
    with pytest.raises(UserError, match=r"bad\.jpg"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("side", [18_000, 100_000])
def test_a_huge_header_is_refused_before_decoding(side):
    file = picture("red")
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    with pytest.raises(UserError, match="more than 300,000,000 pixels"):
        read_image(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])


def test_pictures_are_found_by_content_and_junk_is_not(tmp_path):
    image = picture("red")
    wanted = {"a/deep/x.JPEG": image, "a/empty.jpg": b"", "b/no extension": image, "b/odd.dat": image}
    junk = ["._x.jpg", ".ipynb_checkpoints/x.png", "__MACOSX/x.png", "a/@eaDir/x.jpg/thumb.jpg", "a/video.THM"]
    others = {"notes": b"BMW photos", "clip.mp4": b"\0\0\0\x18ftypmp42" + bytes(64), "x.xmp": b"<x/>"}
    write(tmp_path, wanted | dict.fromkeys(junk, image) | others)
    (tmp_path / "a/up").symlink_to(tmp_path.parent)
    (tmp_path / "a/self").symlink_to("self")
    os.mkfifo(tmp_path / "pipe")
    assert find_pictures(tmp_path) == [tmp_path / name for name in wanted]


def stripes(height, width):
    return (np.indices((height, width)).sum(0) % 2 * 200)[..., None].astype(np.uint8) + noise(height, width) // 5


TORCHVISION = """
import sys, numpy as np
from PIL import Image
from torchvision.transforms.functional import center_crop, resize
images = np.load(sys.argv[1]).values()
np.save(sys.argv[2], [np.asarray(center_crop(resize(Image.fromarray(i), 256), 256)) for i in images])
"""


@pytest.mark.torch
@pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="TORCH_PYTHON is not set")
def test_the_view_is_torchvisions(tmp_path):
    shapes = [(1000, 1500), (500, 333), (256, 259), (256, 261), (40, 57), (300, 300), (3000, 100)]
    images = [stripes(*shape) for shape in shapes]
    np.savez(tmp_path / "in.npz", *images)
    command = [os.environ["TORCH_PYTHON"], "-c", TORCHVISION, tmp_path / "in.npz", tmp_path / "out.npy"]
    subprocess.run(command, check=True)
    views = [evaluation_view(read_image(image), 256) for image in images]
    np.testing.assert_array_equal(views, np.load(tmp_path / "out.npy"))


def test_the_view_is_antialiased_and_central():
    image = stripes(1000, 1500)
    image[:, :240] = image[:, -240:] = 0
    assert np.abs(evaluation_view(read_image(image), 256) - 125.0).max() < 20


def test_a_very_long_picture_is_cheap_and_still_right():
    start = time.process_time()
    assert evaluation_view(Image.new("RGB", (200_000, 1), "red"), 256).shape == (256, 256, 3)
    assert time.process_time() - start < 1
    image = Image.fromarray(noise(10, 1000))
    expected = np.asarray(image.resize((3200, 32), Image.Resampling.BILINEAR))[:, 1584:1616]
    np.testing.assert_allclose(evaluation_view(image, 32).astype(int), expected, atol=1)


def test_imagenet_names():
    classes = imagenet_classes()
    assert list(classes) == sorted(set(classes)) and len(classes) == 1000
    assert [display_name(classes[0]), display_name(classes[1]), display_name("cat")] == ["tench", "goldfish", "cat"]
