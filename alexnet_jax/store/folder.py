"""A run folder's files, and config.json, which makes the folder self-contained."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from alexnet_jax.config import Config, Preprocessing, parse, to_json, validate
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic, remove_partial
from alexnet_jax.model.layers import Network
from alexnet_jax.model.trained import Trained
from alexnet_jax.naming import describe

FORMAT = 2
CONFIG, METRICS, CHECKPOINTS, SPLIT = "config.json", "metrics.jsonl", "checkpoints", "split.json"
MODEL, RESULTS, REPORT = "model.safetensors", "results.json", "report.html"  # written when the run finishes
SEEN, LOCK = "seen.npz", ".lock"


@dataclass(frozen=True)
class Resolved:
    """What was left open when the run began, and must not change after. The defaults are those of format 1."""

    precision: str | None = None
    stripes: int = 1
    stage_ends: tuple[int, ...] = ()
    mesh: str | None = None  # the layout and its shape, where updates after every round depend on them


@dataclass(frozen=True)
class Record:
    """What config.json holds."""

    config: Config  # with the batch size and the steps settled
    network: Network
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    examples: int  # training images
    fingerprint: str  # of the data
    resolved: Resolved = Resolved()


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")


def write_record(folder: Path, record: Record) -> None:
    fields = vars(record) | {"network": record.network.to_json()}
    fields |= {"preprocessing": asdict(record.preprocessing), "resolved": asdict(record.resolved)}
    write_json(folder / CONFIG, {"run_format": FORMAT} | to_json(fields.pop("config"), describe) | fields)


def read_description(folder: Path) -> Trained:
    """The run's model without its weights. It does not depend on the config's fields, whatever becomes of them."""
    return _read(folder)[0]


def read_record(folder: Path) -> Record:
    model, saved = _read(folder)
    with reading(folder / CONFIG, "It may not be an alexnet run's."):
        data = int(saved.pop("examples")), saved.pop("fingerprint")
        resolved = parse(Resolved, saved.pop("resolved", {}))
        return Record(validate(saved), model.network, model.classes, model.preprocessing, *data, resolved)  # type: ignore[arg-type]


def _read(folder: Path) -> tuple[Trained, dict[str, Any]]:
    """The model's description, and config.json's other fields."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}.")
    with reading(folder / CONFIG, "It may not be an alexnet run's."):
        saved = json.loads((folder / CONFIG).read_bytes())
        if (version := saved.pop("run_format")) <= FORMAT:
            network, classes = Network.from_json(saved.pop("network")), parse(tuple[str, ...], saved.pop("classes"))
            if len(classes) != network.classes:
                raise ValueError("its classes do not fit its network")
            return Trained(network, {}, {}, classes, parse(Preprocessing, saved.pop("preprocessing"))), saved
    raise UserError(f"{folder} has run format {version}, and this release reads up to {FORMAT}. Upgrade it.")


def checked_path(out: str) -> Path:
    """The folder that --out names, unless a run could not be kept there."""
    if "://" in out:
        raise UserError(f"--out {out} is a URL, and a run needs a file system. Mount the bucket, and give that path.")
    folder = Path(out).expanduser()
    if "\\" in (whole := os.path.realpath(folder)) or not whole.isprintable():
        raise UserError(
            f"Orbax cannot keep checkpoints in {whole}: a path with a backslash, a control character or bytes that "
            "are not UTF-8. Choose another --out."
        )
    return folder


@contextmanager
def reading(path: Path, advice: str = "Mend or remove it.") -> Iterator[None]:
    """Whatever a damaged file raises becomes one line that names it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, UserError) as error:
        raise UserError(f"{path} is damaged ({repr(error)[:200]}). {advice}") from error


def is_finished(folder: Path) -> bool:
    """The results are written last. Without checkpoints, the model could not be made again and must stay."""
    return (folder / MODEL).exists() and ((folder / RESULTS).exists() or not checkpoint_steps(folder))


def checkpoint_steps(folder: Path) -> list[int]:
    """Newest first. A save in progress has a longer name."""
    return sorted((int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()), reverse=True)


def earlier_run(folder: Path) -> Record | None:
    """The run in `folder`, if it has saved anything. Other people's files under our names are refused."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if (folder / CONFIG).exists():
        record = read_record(folder)
        return record if checkpoint_steps(folder) or (folder / MODEL).exists() else None
    for name in (METRICS, CHECKPOINTS, SPLIT, SEEN, MODEL, RESULTS, REPORT):
        if (folder / name).exists():
            raise UserError(
                f"{folder} is not a run folder, and a run would overwrite its {name}. Choose another --out."
            )
    return None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes and locks the run folder; the lock ends with the process. A new folder that stays empty is removed."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by forked workers
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another run is using {folder}. Wait for it, or choose another --out.") from None
        except OSError:
            pass  # some clusters' file systems have no locks
        for name in (CONFIG, SPLIT, SEEN, MODEL, RESULTS):
            remove_partial(folder / name)
        try:
            yield
        finally:
            if made and not (folder / CONFIG).exists():
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    for path in made:
                        path.rmdir()


class Anchor:
    """Notices that a folder has been renamed or removed. Writing by its path would then split the run in two."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.identity = folder.absolute(), folder.stat()

    def check(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self.folder.stat(), self.identity):
                return
        raise UserError(
            f"The run folder {self.folder} was moved or removed during the run. "
            "Give its new place as --out, and the run resumes from its last checkpoint."
        )
