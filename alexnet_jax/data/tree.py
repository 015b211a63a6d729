"""The files under a folder, less what operating systems, notebooks, NAS boxes and our own runs leave there."""

import os
from collections.abc import Iterator
from pathlib import Path

from alexnet_jax.errors import UserError

JUNK = {
    *("__macosx", "__pycache__", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information", "thumbs.db"),  # Windows
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),  # Synology and QNAP
}


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK


def _is_run_config(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b'"run_format"' in file.read(2**16)
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        return False


def walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, os.DirEntry]]:
    """Each file's name within `folder` and its entry, sorted. Links are followed, but not in circles."""
    real = folder.resolve()
    if any(passed.is_relative_to(real) for passed in above):
        return
    try:
        entries = sorted((e for e in os.scandir(folder) if not is_junk(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its path and permissions.") from error
    if prefix and any(entry.name == "config.json" and _is_run_config(Path(entry)) for entry in entries):
        return  # a run's figures are not data
    for entry in entries:
        if entry.is_symlink() and not Path(entry).exists():
            yield prefix + entry.name, entry  # a broken link to a picture is an unreadable picture
        elif entry.is_dir():
            yield from walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield prefix + entry.name, entry
