"""A source's packs, within the cache or a `--pack-dir`: finding them, and adding one.

A pack is written as a draft under a name of its own, and renamed when it is whole. So no two processes ever write
one file, and locks only save them from doing the same work twice.
"""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from alexnet_jax.console import note
from alexnet_jax.data import cache
from alexnet_jax.data.depth import Levels
from alexnet_jax.data.encoding import Donor, Encoder
from alexnet_jax.data.pack import (
    ORIGIN,
    ROW,
    RUNS,
    DamagedPack,
    Manifest,
    Origin,
    checksum,
    is_draft,
    open_split,
    read_manifest,
    read_origin,
    stem,
    verified,
)
from alexnet_jax.data.sources.listing import Source
from alexnet_jax.errors import UserError
from alexnet_jax.files import try_lock


def place(data: str) -> str:
    """One name for a source, however it was typed."""
    path = os.path.expanduser(data)  # noqa: PTH111 (Path's raises for an unknown user)
    return os.path.realpath(path) if os.path.exists(path) else data  # noqa: PTH110 (or where it may not look)


class Shelf:
    def __init__(self, source: Source, resize: int, pack_dir: str | None) -> None:
        self.source, self.resize, self.private = source, resize, not pack_dir
        self.root, self.place = cache.packs_folder(pack_dir), place(source.name)

    def origin(self, encoding: str, settings: object, levels: Levels | None) -> Origin:
        return Origin(self.place, self.source.stamp, self.resize, encoding, ascii(settings), levels)

    def _folders(self) -> dict[Path, Origin]:
        """The source's packs and drafts of this size, whatever the source held when they were made."""
        folders = sorted(self.root.glob(f"*{stem(self.place, self.resize)}*"))
        origins = {folder: read_origin(folder) for folder in folders}
        return {f: o for f, o in origins.items() if o and (o.source, o.resize) == (self.place, self.resize)}

    def _is_current(self, origin: Origin) -> bool:
        return origin.stamp == self.source.stamp and not any(os.access(path, os.R_OK) for path in origin.absent)

    def open[T](self, open_pack: Callable[[Path, Manifest], T | None], build: Callable[[], object]) -> T:
        """What `open_pack` makes of a pack of the source as it is now. If it takes none, one is built for it."""

        def find() -> T | None:
            for folder, origin in self._folders().items():
                if not is_draft(folder) and self._is_current(origin):
                    with suppress(DamagedPack):
                        if (opened := open_pack(folder, read_manifest(folder))) is not None:
                            self.prune(origin, keep=folder)
                            return opened
            return None

        if (opened := find()) is not None:  # without the lock, so that a read-only folder of packs will do
            return opened
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with self._turn():
                if (opened := find()) is None:  # unless another process has built it meanwhile
                    build()
        except (OSError, MemoryError, DamagedPack) as error:
            if (opened := find()) is None:
                cause = getattr(error, "strerror", None) or str(error) or "there is not enough memory"
                raise UserError(
                    f"Cannot write a pack in {self.root}: {cause}. "
                    "Mend that and the same command carries on, or give another --pack-dir."
                ) from error
        if opened is None and (opened := find()) is None:
            raise UserError(f"{self.source.name} changed while it was being packed. Give the same command again.")
        return opened

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for others who are packing this source, as far as the file system can tell."""
        path = self.root / f".{stem(self.place, self.resize)}{checksum(os.fsencode(self.place)):x}.lock"
        with ExitStack() as stack:
            with suppress(OSError):
                lock = stack.enter_context(path.open("a"))
                stack.callback(cache.unlink, path)
                if try_lock(lock) is False:
                    note("Waiting for another process that is packing the same data.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def last_levels(self) -> Levels | None:
        """An earlier pack's black and white, which the next one probably shares."""
        return next((o.levels for o in self._folders().values() if o.levels and o.encoding != "view"), None)

    def donors(self) -> list[Donor]:
        donors = []
        for folder, origin in self._folders().items():
            for index in sorted(folder.glob("*.index")):
                made_by = Encoder(origin.resize, origin.encoding if index.stem == "train" else "view", origin.levels)
                with suppress(OSError, KeyError, UserError):
                    seal = None if is_draft(folder) else read_manifest(folder)["splits"][index.stem]
                    content = verified(index, seal["index"]) if seal else index.read_bytes()
                    donors.append(Donor(index, np.frombuffer(content, ROW, len(content) // ROW.itemsize), made_by))
        return donors

    @contextmanager
    def draft(self, origin: Origin) -> Iterator[Path]:
        """A new folder to write in. If the work stops, it stays for the next attempt to take its records."""
        earlier = [f for f, o in self._folders().items() if is_draft(f) and _kind(o) == _kind(origin)]
        for folder in sorted(earlier, key=cache.size)[:-1]:
            cache.remove_if_unneeded(folder)
        folder = self.root / cache.draft_name(origin)
        folder.mkdir(0o700 if self.private else 0o777)
        with (folder / ORIGIN).open("w+") as file:
            try_lock(file, shared=True)
            file.write(origin.to_json())
            file.flush()
            yield folder

    def publish(self, draft: Path, origin: Origin) -> Path:
        (draft / ORIGIN).write_text(origin.to_json())
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (draft / RUNS).mkdir()
        if not self.private:
            with suppress(OSError):
                (draft / RUNS).chmod(0o1777)  # whoever may read the pack may say that they need it
        folder = self.root / origin.name
        if folder.exists() and not _is_sound(folder):
            note(f"The pack {folder} is damaged, so it has been made again.")
            for path in sorted(draft.iterdir()):  # file by file, so that the runs that need it stay on record
                if path.name != RUNS:
                    path.replace(folder / path.name)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not _is_sound(folder):  # or another process, which saw no lock, was quicker
                raise
        return folder

    def prune(self, newest: Origin, keep: Path | None = None) -> None:
        """Remove the drafts and packs that `newest` takes the place of, unless someone needs them."""
        for folder, origin in self._folders().items():
            replaced = origin.encoding != newest.encoding or not self._is_current(origin)
            outdone = is_draft(folder) or (origin.settings == newest.settings and replaced)
            if folder != keep and _kind(origin) == _kind(newest) and outdone:
                cache.remove_if_unneeded(folder)


def _kind(origin: Origin) -> str:
    """Packs of one kind share their records."""
    return "jpeg" if origin.encoding == "auto" else origin.encoding


def _is_sound(folder: Path) -> bool:
    try:
        manifest = read_manifest(folder)
        for name in manifest["splits"]:
            open_split(folder, manifest, name, manifest["resize"])
    except UserError:
        return False
    return read_origin(folder) is not None
