"""The one decoder of users' pictures, and the one way to resize them."""

import io
import struct
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, PngImagePlugin

from alexnet_jax.data.tree import walk
from alexnet_jax.errors import UserError

PIXEL_LIMIT = 300_000_000  # the largest phone sensors have 200 million

# Pillow knows more, but not as pictures: it would open videos and hand PostScript to an interpreter.
FORMATS = "JPEG PNG BMP GIF PPM TIFF WEBP HEIF AVIF JPEG2000 PSD QOI ICO PCX DDS TGA".split()  # noqa: SIM905
PICTURE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp"),
    *("heic", "heif", "hif", "avif", "jp2", "ppm", "pgm", "pbm", "tga"),
}
# Annotations are too many to open. Video thumbnails and cameras' raw files would pass for JPEG and TIFF.
OTHER_SUFFIXES = {"xml", "json", "thm", "dng", "cr2", "nef", "arw", "pef", "srw"}
CHANNELS = [(), (1,), (2,), (3,), (4,)]
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of history there
warnings.filterwarnings("ignore", module=r"PIL\.")  # about damaged metadata, which viewers pass over too


def is_picture(name: str, open_file: Callable[[], IO[Any] | None]) -> bool:
    """Whether a file is meant as a picture: by its extension, or failing that by its header."""
    suffix = name.rpartition(".")[2].lower()
    if suffix in PICTURE_SUFFIXES or suffix in OTHER_SUFFIXES:
        return suffix in PICTURE_SUFFIXES
    try:
        with open_file() or io.BytesIO() as file:
            head = file.read(32)
            Image.init()
            accepts = {kind: Image.OPEN[kind][1] for kind in FORMATS}
            kinds = [kind for kind, accept in accepts.items() if accept and accept(head)]
            # Read on and never back: in a compressed archive, going back starts from the top.
            return bool(kinds and Image.open(io.BytesIO(head + file.read(2**26)), formats=kinds))
    except Exception as error:  # such as a note that begins with "BM"
        return isinstance(error, Image.DecompressionBombError)


def find_pictures(folder: Path) -> list[Path]:
    """Every picture under a folder, in depth and sorted."""
    paths = (Path(entry) for _, entry in walk(folder))
    return [path for path in paths if is_picture(path.name, partial(path.open, "rb"))]


def read_image(source: str | Path | bytes | Image.Image | np.ndarray, *, draft: int = 0) -> Image.Image:
    """A picture in RGB as a viewer shows it: upright, 8 bits deep, and with transparency on white.

    With `draft`, a JPEG may be decoded at a fraction of its size, with sides no shorter than that.
    """
    if isinstance(source, np.ndarray):
        return _as_shown(_from_array(source))
    if not isinstance(source, str | Path | bytes | Image.Image):
        raise UserError(f"An image is a path, a PIL image or a uint8 array, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _as_shown(_upright(source))
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > PIXEL_LIMIT:
                raise Image.DecompressionBombError
            if draft:
                image.draft(None, (draft, draft))
            return _as_shown(_upright(image))
    except Exception as error:  # a decoder that is fed a damaged file may raise anything
        name = source if isinstance(source, str | Path) else "the image"
        raise UserError(f"Cannot read {name}: {_reason(error)}.") from error


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than {PIXEL_LIMIT:,} pixels. Scale it down"
    if isinstance(error, Image.UnidentifiedImageError):
        return "it is empty, damaged or not a picture"
    return getattr(error, "strerror", None) or f"it is damaged ({' '.join(str(error).split())})"


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.size == 0 or array.ndim < 2 or array.shape[2:] not in CHANNELS:
        raise UserError(
            f"An image array must be uint8, shaped (height, width) or (height, width, 1 to 4 channels), "
            f"not {array.dtype} {array.shape}."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _upright(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not fail on metadata that it cannot write back."""
    image.load()  # which turns a TIFF, and takes its tag away
    try:
        turned = image.transpose(TURNS[image.getexif()[ExifTags.Base.Orientation]])
    except (KeyError, SyntaxError, ValueError, struct.error):  # no tag, or none that can be read
        return image
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}  # turn it once
    return turned


def _as_shown(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))  # these state no range
        white = next((level for level in whites if values.max() <= level), values.max())
        image = Image.fromarray((values.clip(0) / white * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def centre(length: int, size: int) -> int:
    """Where a central crop starts, rounded as torchvision's CenterCrop rounds it."""
    return round((length - size) / 2)


def resized_sides(sides: tuple[int, ...], resize: int) -> tuple[int, int]:
    """Two sides once the shorter is `resize`, rounded as torchvision's Resize rounds them."""
    short = min(sides)
    return resize * sides[0] // short, resize * sides[1] // short


def fit(image: Image.Image, resize: int, aspect: int) -> Image.Image:
    """The image with its short side at `resize`, and the long one cut to `aspect` times that."""
    width, height = resized_sides(image.size, resize)
    kept = min(width, aspect * resize), min(height, aspect * resize)
    left, top = centre(width, kept[0]), centre(height, kept[1])
    right, bottom = left + kept[0], top + kept[1]
    if max(width, height) > 32 * resize:  # resample only what is kept, which may differ by one grey level
        x, y = image.width / width, image.height / height
        return image.resize(kept, Image.Resampling.BILINEAR, (left * x, top * y, right * x, bottom * y))
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return image if image.size == kept else image.crop((left, top, right, bottom))


def evaluation_view(image: Image.Image, resize: int) -> np.ndarray:
    """The central square once the short side is `resize`: uint8 (resize, resize, 3)."""
    return np.array(fit(image, resize, aspect=1))
