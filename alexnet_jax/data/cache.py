"""What the cache holds, which runs need it, and removing the rest. In any doubt, a thing is kept."""

import json
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from alexnet_jax.data.pack import MANIFEST, ORIGIN, RUNS, Origin, checksum, is_draft, read_origin
from alexnet_jax.files import atomic, cache_folder, try_lock

HELD = ".packs"  # in a run's folder: a name for the run, which moves with it, and the packs that it holds
PACK_NAME = re.compile(r"\w*-\d+(-[0-9a-f]{16}){1,2}")
PACK_FILE = re.compile(rf"(train|val|test)\.(records|index|names)|{MANIFEST}|{ORIGIN}|{RUNS}")
FEATURES = re.compile(r"\w*-\d+-[0-9a-f]{16}\.(training|labels)\.npz")  # of a source, beside its packs
PROGRAM = re.compile(r".+-[0-9a-f]{64}-(cache|atime)")  # as JAX names them
CUT_SHORT = re.compile(r"\..+\.[0-9a-f]+\.partial")  # as `atomic` does
IDLE = 3600  # seconds without a write, after which another host's draft, or a download, has been given up


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str  # pack, unfinished pack, features, download or compiled programs
    bytes: int
    source: str | None = None  # what a pack was made from
    runs: tuple[str, ...] = ()  # the unfinished runs that need it, where they were last seen
    kept: str | None = None  # why `clean` leaves it, or None if it does not


def packs_folder(pack_dir: str | None = None) -> Path:
    return Path(pack_dir).expanduser().absolute() if pack_dir else cache_folder() / "packs"


def hold(pack: Path | str, run: Path | str) -> None:
    """Keep a pack until `release`, wherever the run's folder goes meanwhile."""
    pack, run = Path(pack).absolute(), Path(run).resolve()
    if not read_origin(pack):
        return  # nothing ever removes it
    name, packs = _held(run)
    name = name or secrets.token_hex(8)
    with suppress(OSError):
        _write_held(run, name, sorted({*packs, str(pack)}))
    with suppress(OSError):  # the folder of packs may be read-only
        (pack / RUNS / f"{name}-{checksum(os.fsencode(run)):016x}").write_bytes(os.fsencode(run))


def release(pack: Path | str, run: Path | str) -> None:
    """The run has finished, and needs neither this pack nor any other that it held."""
    run = Path(run).resolve()
    name, packs = _held(run)
    if not (name and packs):
        return
    for folder in map(Path, {str(pack), *packs}):
        for marker in (folder / RUNS).glob(f"{name}-*"):
            with suppress(OSError):
                seen = Path(os.fsdecode(marker.read_bytes()))
                if (
                    seen == run or _held(seen)[0] != name
                ):  # the run has moved. If it was copied, the original still needs the pack
                    marker.unlink()
    with suppress(OSError):
        _write_held(run, name, [])  # which tells the caches of other hosts too


def _write_held(run: Path, name: str, packs: list[str]) -> None:
    with atomic(run / HELD) as scratch:
        scratch.write_text(json.dumps({"run": name, "packs": packs}))


def _held(run: Path) -> tuple[str | None, list[str]]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        held = json.loads((run / HELD).read_bytes())
        if held["run"].isalnum():
            return held["run"], [str(pack) for pack in held["packs"]]
    return None, []


def contents(pack_dir: str | None = None) -> list[Entry]:
    """Everything in the cache, or the packs in `pack_dir`."""
    folders = sorted(packs_folder(pack_dir).glob("*"))
    entries = [_pack_entry(folder) for folder in folders if read_origin(folder) or PACK_NAME.fullmatch(folder.name)]
    for path in filter(_is_own_features, folders):
        entries.append(Entry(path, "features", size(path)))
    if not pack_dir:
        for path in sorted((cache_folder() / "downloads").glob("*")):
            kept = None if CUT_SHORT.fullmatch(path.name) and _is_idle([path]) else "it may have been put there by hand"
            entries.append(Entry(path, "download", size(path), kept=kept))
        if programs := _programs():
            entries.append(Entry(programs[0].parent, "compiled programs", sum(map(size, programs))))
    return entries


def _is_own_features(path: Path) -> bool:
    """Or what a killed run left of them. Only their owner can read them."""
    abandoned = CUT_SHORT.fullmatch(path.name) and FEATURES.match(path.name, 1) and _is_idle([path])
    return bool(FEATURES.fullmatch(path.name) or abandoned) and os.access(path, os.R_OK)


def _programs() -> list[Path]:
    return [path for path in (cache_folder() / "programs").glob("*") if PROGRAM.fullmatch(path.name)]


def clean(pack_dir: str | None = None) -> list[Entry]:
    """Remove whatever in `contents` nobody needs, and return it."""
    removed = []
    for entry in contents(pack_dir):
        if entry.kept or (entry.source and not remove_if_unneeded(entry.path)):
            continue
        if entry.kind in ("download", "features"):
            unlink(entry.path)
        elif entry.kind == "compiled programs":
            for path in _programs():
                unlink(path)
        removed.append(entry)
    return removed


def remove_if_unneeded(folder: Path) -> bool:
    """Remove a pack or a draft unless there is a reason to keep it, and say whether it went."""
    if _pack_entry(folder).kept:
        return False
    with suppress(OSError):
        for marker in (folder / RUNS).glob("*"):
            if not _holder(marker):
                marker.unlink()
        for path in sorted(folder.iterdir(), key=lambda path: (path.name != RUNS, path.name == ORIGIN)):
            path.rmdir() if path.name == RUNS else path.unlink()  # the first fails if a run has come meanwhile
        folder.rmdir()
    return not folder.exists()


def _holder(marker: Path) -> str | None:
    """Where the run was last seen, unless it is there now and says that it has finished."""
    run = os.fsdecode(marker.read_bytes()) or "a run that is just starting"
    return None if _held(Path(run)) == (marker.name.partition("-")[0], []) else run


def _pack_entry(folder: Path) -> Entry:
    origin, kind = read_origin(folder), "unfinished pack" if is_draft(folder) else "pack"
    runs: tuple[str, ...] = ()
    try:
        markers = sorted((folder / RUNS).iterdir()) if (folder / RUNS).exists() else []
        runs = tuple(dict.fromkeys(filter(None, map(_holder, markers))))
        kept = "an unfinished run needs it" if runs else _reason_to_keep(folder, origin) if origin else None
    except OSError as error:
        kept = f"it cannot be examined ({error.strerror})"
    if not origin:
        kept = "another release made it, so there is no record of who needs it"
    return Entry(folder, kind, size(folder), origin.source if origin else None, runs, kept)


def _reason_to_keep(folder: Path, origin: Origin) -> str | None:
    paths = list(folder.iterdir())
    if folder.is_symlink() or not all(PACK_FILE.fullmatch(path.name) for path in paths):
        return "it is a link, or holds other files"
    if folder.stat().st_uid != os.getuid():
        return "it is another user's"
    source = Path(origin.source)  # an empty folder is what a disk leaves when it is not mounted
    if source.is_absolute() and not is_draft(folder) and not (source.is_file() or any(source.glob("*"))):
        return "its source is gone, so it may be the only copy"
    for path in paths:
        if path.name != RUNS:
            with path.open("r+b") as file:  # NFS locks only what is open for writing
                if try_lock(file) is False:
                    return "it is in use"
    if is_draft(folder) and not _has_ended(folder) and not _is_idle(paths):
        return "it may still be being written"
    return None


def draft_name(origin: Origin) -> str:
    """A unique name, with the writer's host and process id for file systems that have no locks."""
    return f".{origin.name}.{_host()}.{os.getpid()}.{secrets.token_hex(4)}.partial"


def _has_ended(draft: Path) -> bool:
    """Whether its writer is known to have stopped. This process's own drafts are locked while it writes them."""
    if not (writer := re.search(rf"\.{_host()}\.(\d+)\.", draft.name)):
        return False
    try:
        os.kill(int(writer[1]), 0)  # which sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return int(writer[1]) == os.getpid()


def _host() -> str:
    return f"{checksum(socket.gethostname().encode()) >> 32:08x}"


def _is_idle(paths: list[Path]) -> bool:
    with suppress(OSError):
        return all(time.time() - path.stat().st_mtime > IDLE for path in paths)
    return False


def size(path: Path) -> int:
    """The bytes in a file, or under a folder."""
    total = 0
    for file in [path, *path.rglob("*")]:
        with suppress(OSError):
            total += file.stat().st_size if file.is_file() else 0
    return total


def unlink(path: Path) -> None:
    """Removes a file, if it exists and we are allowed to."""
    with suppress(OSError):
        path.unlink()
