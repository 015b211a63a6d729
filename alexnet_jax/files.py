"""Where cached files live, how a file appears whole or not at all, and locks for file systems that have them."""

import fcntl
import glob
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs

CACHE_PARTS = ("packs", "downloads", "programs")
CACHE_FOLDER = re.compile(r"\.?\w*-\d+-[0-9a-f]{16}.*|xla_\w+")  # what we and XLA make within those


def cache_folder() -> Path:
    """The folder of packs, downloads and compiled programs, which only this user may open. `ALEXNET_CACHE` moves it."""
    chosen = os.environ.get("ALEXNET_CACHE")
    folder = Path(chosen or platformdirs.user_cache_dir("alexnet-jax")).expanduser().absolute()
    with suppress(OSError):  # read-only, or someone else's
        folder.mkdir(0o700, parents=True, exist_ok=True)
    # ALEXNET_CACHE may be a shared folder such as /scratch. Then only our sub-folders are made private, and only
    # if they hold none of the user's own folders.
    for path in [*([] if chosen else [folder]), *(folder / part for part in CACHE_PARTS)]:
        with suppress(OSError):
            path.mkdir(0o700, exist_ok=True)
            if path.stat().st_mode & 0o077 and not (chosen and _has_other_folders(path)):
                path.chmod(0o700)
    return folder


def _has_other_folders(folder: Path) -> bool:
    return any(path.is_dir() and not CACHE_FOLDER.fullmatch(path.name) for path in folder.iterdir())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # two hosts may share a process id
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_partial(path: Path) -> None:
    """Removes what a killed `atomic(path)` left. The caller must be the only writer of `path`."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        scratch.unlink()


def try_lock(file: IO[Any] | int, *, shared: bool = False) -> bool | None:
    """Lock a file until it is closed. False if someone else has it, and None if the file system has no locks."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
