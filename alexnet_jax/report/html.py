"""What all pages share: the templates, and how a page is written and kept private.

A template marks what is private: a photo is an <img> with a title, and any other text is in a <span class="private">.
A user's text is escaped, so it can neither forge nor break these marks.
"""

import base64
import re
from datetime import timedelta
from pathlib import Path

import jinja2
import xxhash
from markupsafe import Markup

from alexnet_jax.console import printable
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic

PRIVATE = "private"  # the folder, beside a run's report
SIGNATURE = Markup('<meta name="generator" content="alexnet-jax">')
PHOTO = re.compile(r'<img src="data:image/(\w+);base64,([^"]*)" alt="[^"]*" title="[^"]*">')
PHOTO_FILE = re.compile(r"[0-9a-f]{16}\.(png|jpeg)")

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals["signature"] = SIGNATURE
TEMPLATES.filters |= {
    "number": "{:,.0f}".format,
    "percent": "{:.1%}".format,
    "clock": lambda seconds: timedelta(seconds=round(seconds)),
}


def private(text: object) -> Markup:
    return Markup('<span class="private">{}</span>').format(printable(str(text)))


def shareable(page: str) -> tuple[str, dict[str, bytes]]:
    """The page without what is private, and by name the photos that it now looks for in the private folder."""
    photos = {}

    def moved(photo: re.Match[str]) -> str:
        content = base64.b64decode(photo[2])
        photos[name := f"{xxhash.xxh3_64_hexdigest(content)}.{photo[1]}"] = content
        return f'<img src="{PRIVATE}/{name}" alt="" class="photo">'

    page = re.sub(r'(?<=<span class="private">)[^<]*|<!-- \w+ -->', "", page)
    return PHOTO.sub(moved, page), photos


def keep_photos(folder: Path, photos: dict[str, bytes]) -> None:
    """Writes the photos, and removes those of an earlier page."""
    for path in folder.iterdir():
        if PHOTO_FILE.fullmatch(path.name):
            path.unlink()
    for name, content in photos.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(content)


def earlier_page(path: Path) -> str:
    """The page of ours that is there, if any. Anyone else's file is refused."""
    earlier = path.read_text("utf-8", "replace") if path.is_file() else ""
    if path.exists() and SIGNATURE not in earlier[:500]:
        raise UserError(f"{path} was not written by alexnet, so it is left as it is. Move it to get a page there.")
    return earlier


def write_page(path: Path, page: str, *, owner_only: bool = False) -> None:
    with atomic(path) as scratch:
        scratch.touch(0o600 if owner_only else 0o666)
        scratch.write_text(page, "utf-8")
