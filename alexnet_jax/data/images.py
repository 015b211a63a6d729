"""The one decoder of users' pictures, and the one way to resize them."""

import errno
import io
import re
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from alexnet_jax.data.depth import Levels, to_bytes, value_range
from alexnet_jax.data.tree import walk
from alexnet_jax.errors import UserError

PIXEL_LIMIT = 300_000_000  # the largest phone sensors have 200 million

# Pillow knows more, but not as pictures: it would open videos and hand PostScript to an interpreter.
FORMATS = "JPEG PNG BMP GIF PPM TIFF WEBP AVIF JPEG2000 PSD QOI ICO PCX DDS TGA".split()  # noqa: SIM905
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
UNSUPPORTED = re.compile("unsupported|not supported|not implemented|cannot handle|unknown pixel mode", re.IGNORECASE)
OUT_OF_MEMORY = re.compile("out of memory|insufficient memory|decoder error -9", re.IGNORECASE)
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)  # a broken link, or a file that is not for us

type Decoded = tuple[Image.Image, Levels | None]  # a picture, and the range of its values if they exceed 8 bits


class Unreadable(UserError):
    """The fault is in the file's content, so no later attempt will read it either."""

    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"Cannot read {name}: it is {reason}.")
        self.reason = reason


_lock, _restore, _readers = threading.Lock(), ExitStack(), 0


@contextmanager
def pillow_limits() -> Iterator[None]:
    """Pillow's limits are global. They are ours while any thread is in this block, and the caller's again after."""
    global _readers
    with _lock:
        if not _readers:
            _restore.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about damaged metadata, which viewers pass over too
            _restore.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
            _restore.callback(setattr, PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_CHUNK)
            Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT
            PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of history there
        _readers += 1
    try:
        yield
    finally:
        with _lock:
            _readers -= 1
            if not _readers:
                _restore.close()


def is_picture(name: str, open_file: Callable[[], IO[Any] | None]) -> bool:
    """Whether a file is meant as a picture: by its extension, or failing that by its header."""
    suffix = name.rpartition(".")[2].lower()
    if suffix in PICTURE_SUFFIXES or suffix in OTHER_SUFFIXES:
        return suffix in PICTURE_SUFFIXES
    try:
        with open_file() or io.BytesIO() as file, pillow_limits():
            head = file.read(32)
            kinds = _formats_of(head)
            # Read on and never back: in a compressed archive, going back starts from the top.
            return bool((kinds or _is_heif(head)) and _open(io.BytesIO(head + file.read(2**26)), kinds))
    except Exception as error:  # such as a note that begins with "BM"
        if not _is_contents_fault(error) and getattr(error, "errno", None) not in ABSENT:
            raise cannot_read(name, error) from error
        return isinstance(error, Image.DecompressionBombError)


def find_pictures(folder: Path) -> list[Path]:
    """Every picture under a folder, in depth and sorted."""
    paths = (Path(entry) for _, entry in walk(folder))
    return [path for path in paths if is_picture(path.name, partial(path.open, "rb"))]


def read_image(
    source: str | Path | bytes | Image.Image | np.ndarray, *, draft: int = 0, levels: Levels | None = None
) -> Image.Image:
    """A picture in RGB as a viewer shows it: upright, 8 bits deep, and with transparency on white.

    With `draft`, a JPEG may be decoded at a fraction of its size, with sides no shorter than that.
    `levels` are the values of black and white in files of more than 8 bits: a model's `preprocessing.levels`.
    """
    name = source if isinstance(source, str | Path) else "the image"
    with pillow_limits():
        return decode(source, name, draft, levels)[0]


def decode(source: object, name: object, draft: int, levels: Levels | None) -> Decoded:
    """`read_image` for a caller inside `pillow_limits`, with the range of the values too."""
    if isinstance(source, np.ndarray):
        return _in_rgb(_from_array(source)), None
    if not isinstance(source, str | Path | bytes | Image.Image):
        raise UserError(f"An image is a path, a PIL image or a uint8 array, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source, levels)
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            return _from_file(file, draft, levels)
    except Exception as error:  # a decoder that is fed a damaged file may raise anything
        raise (Unreadable(name, _reason(error)) if _is_contents_fault(error) else cannot_read(name, error)) from error


def cannot_read(name: object, error: Exception) -> UserError:
    """For a fault of the disk or of the memory, which says nothing about the file."""
    cause = getattr(error, "strerror", None) or "there is not enough memory"
    return UserError(f"Cannot read {name}: {cause}. Mend that, and give the same command again.")


def _is_contents_fault(error: Exception) -> bool:
    """The system's errors have a number, and Pillow's have none. A false offset makes a seek invalid."""
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return False
    return getattr(error, "errno", None) in (None, errno.EINVAL)


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"too large, with more than {PIXEL_LIMIT:,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return str(error)
    detail = " ".join(str(error).split())
    unsupported = isinstance(error, NotImplementedError) or UNSUPPORTED.search(detail)
    return f"{'of an unsupported kind' if unsupported else 'damaged'} ({detail})"


def _is_heif(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and pi_heif.get_file_mimetype(head).startswith("image/hei")


def _formats_of(head: bytes) -> list[str]:
    Image.init()
    return [kind for kind in FORMATS if (accept := Image.OPEN[kind][1]) and accept(head)]


def _open(file: IO[bytes], formats: list[str]) -> Image.Image:
    """Like `Image.open`, but for HEIF too, and its error is the decoder's own."""
    if _is_heif(head := file.read(32)):
        file.seek(0)
        with suppress(SyntaxError):  # an AVIF file may begin alike
            return pi_heif.HeifImageFile(file)
    try:
        return Image.open(file, formats=formats)
    except Image.UnidentifiedImageError:
        for kind in _formats_of(head)[:1]:
            file.seek(0)
            return Image.OPEN[kind][0](file, "")
        raise Image.UnidentifiedImageError("not in a supported picture format" if head else "empty") from None


def _from_file(file: IO[bytes], draft: int, levels: Levels | None) -> Decoded:
    try:
        image = _open(file, FORMATS)
    except SyntaxError as error:
        if "unknown pixel mode" in str(error) and (values := _tiff_values(file)) is not None:
            return _from_values(values, levels)
        raise
    _check_size(*image.size)
    if draft:
        image.draft(None, (draft, draft))
    return _as_shown(image, levels)


def _check_size(width: int, height: int) -> None:
    if width * height > PIXEL_LIMIT:
        raise Image.DecompressionBombError


def _deep_colour(image: Image.Image) -> np.ndarray | None:
    """The values of a picture in 16-bit colour, unless Pillow has loaded it already."""
    if image.mode in ("RGB", "RGBA") and (file := getattr(image, "fp", None)):
        if isinstance(image, TiffImagePlugin.TiffImageFile) and 16 in image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]:
            return _tiff_values(file)
        if isinstance(image, PngImagePlugin.PngImageFile) and any(";16" in str(tile.args) for tile in image.tile):
            return _opencv_values(file)
    return None


def _tiff_values(file: IO[bytes]) -> np.ndarray | None:
    """Those of a TIFF of grey or of interleaved RGB, which are the kinds that OpenCV reads rightly."""
    file.seek(0)
    head = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(head if b"+" in head[2:4] else head[:8])  # + marks a BigTIFF
    file.seek(tags.next)
    tags.load(file)
    _check_size(tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH])
    kind = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION), tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    interleaved = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION, 1) == 1
    return _opencv_values(file) if interleaved and kind in ((1, 1), (2, 3), (2, 4)) else None


def _opencv_values(file: IO[bytes]) -> np.ndarray | None:
    """Pillow has colour only in 8 bits: it drops the low byte of 16, and refuses floats."""
    import cv2  # late: few data sets get here

    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    return values if values is None or values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.size == 0 or array.ndim < 2 or array.shape[2:] not in CHANNELS:
        raise UserError(
            f"An image array must be uint8, shaped (height, width) or (height, width, 1 to 4 channels), "
            f"not {array.dtype} {array.shape}."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _upright(image: Image.Image, tagged: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not fail on metadata that it cannot write back."""
    try:
        turned = image.transpose(TURNS[tagged.getexif()[ExifTags.Base.Orientation]])
    except (KeyError, SyntaxError, ValueError, struct.error):  # no tag, or none that can be read
        return image
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}  # turn it once
    return turned


def _as_shown(image: Image.Image, levels: Levels | None) -> Decoded:
    if (values := _deep_colour(image)) is not None:
        shown, extent = _from_values(values, levels)
        return (shown if image.format == "TIFF" else _upright(shown, image)), extent  # OpenCV turns a TIFF
    image.load()  # which turns a TIFF, and takes its tag away
    upright = _upright(image, image)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        return _from_values(np.asarray(upright), levels)
    if image.mode == "L" and getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT) == (2,):
        return _from_values(np.asarray(upright).view(np.int8), levels)  # Pillow takes signed bytes for unsigned
    return _in_rgb(upright), None


def _from_values(values: np.ndarray, levels: Levels | None) -> Decoded:
    return _in_rgb(Image.fromarray(to_bytes(values, levels))), value_range(values)


def _in_rgb(image: Image.Image) -> Image.Image:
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


def resize_and_trim(image: Image.Image, resize: int, aspect: int) -> Image.Image:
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
    return np.array(resize_and_trim(image, resize, aspect=1))
