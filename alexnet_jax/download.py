"""Fetching a published file once, and knowing that it is the right one."""

import hashlib
import http.client
import urllib.parse
import urllib.request
from pathlib import Path

from alexnet_jax.console import note, progress
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic, cache_folder

TIMEOUT = 20  # seconds of silence


def download(url: str, *, checksum: str, algorithm: str = "sha256") -> Path:
    """The cached copy of `url`, whose hexadecimal digest starts with `checksum`."""
    path = cache_folder() / "downloads" / Path(urllib.parse.urlsplit(url).path).name

    def intact(copy: Path) -> bool:
        with copy.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest().startswith(checksum.lower())

    if path.exists():
        if not intact(path):
            raise UserError(f"{path} fails its {algorithm} checksum. Delete it, or replace it with {url}.")
        return path

    by_hand = f"Fetch it some other way and put it at {path}."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as scratch:
            _fetch(url, scratch)
            if not intact(scratch):
                raise UserError(f"What arrived from {url} fails its {algorithm} checksum. {by_hand}")
    except (OSError, http.client.HTTPException) as error:
        reason = " ".join(str(getattr(error, "reason", error)).split())
        raise UserError(f"Could not download {url} ({reason}). {by_hand}") from error
    return path


def _fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT) as response, path.open("wb") as file:
        note(f"Downloading {url}")
        with progress("Downloading", response.length) as advance:
            while chunk := response.read(2**18):
                advance(file.write(chunk))
        if response.length:
            raise ConnectionError(f"the connection closed {response.length:,} bytes early")
