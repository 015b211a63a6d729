"""A run folder's files, and config.json, which makes the folder self-contained."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from alexnet_jax.config import Config, Preprocessing, flag, flatten, parse, validate
from alexnet_jax.console import note
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic, remove_partial
from alexnet_jax.model.layers import Network

FORMAT = 1
CONFIG, METRICS, CHECKPOINTS, SPLIT = "config.json", "metrics.jsonl", "checkpoints", "split.json"
MODEL, RESULTS, REPORT = "model.safetensors", "results.json", "report.html"  # written when the run finishes

FREE_ON_RESUME = """name data out stop_at accumulate deterministic workers log_every eval_every checkpoint_every
    pack_dir fake_devices processes profile mesh.layout mesh.model mesh.wire mesh.devices mesh.cpu_devices"""


@dataclass(frozen=True)
class Record:
    config: Config  # with the batch size and the steps settled
    network: Network
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    examples: int  # training images
    fingerprint: str  # of the data


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")


def write_record(folder: Path, record: Record) -> None:
    fields = asdict(record) | {"network": record.network.to_json()}
    write_json(folder / CONFIG, {"run_format": FORMAT} | fields.pop("config") | fields)


def read_record(folder: Path) -> Record:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG}.")
    with reading(folder / CONFIG, "It may not be an alexnet run's."):
        saved = json.loads((folder / CONFIG).read_bytes())
        if (version := saved.pop("run_format")) <= FORMAT:
            network, classes = Network.from_json(saved.pop("network")), parse(tuple[str, ...], saved.pop("classes"))
            preprocessing, examples = parse(Preprocessing, saved.pop("preprocessing")), int(saved.pop("examples"))
            fingerprint = saved.pop("fingerprint")
            if len(classes) != network.classes:
                raise ValueError("its classes do not fit its network")
            return Record(validate(parse(Config, saved)), network, classes, preprocessing, examples, fingerprint)
    raise UserError(f"{folder} has run format {version}, and this release reads up to {FORMAT}. Upgrade it.")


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
    for name in (METRICS, CHECKPOINTS, SPLIT, MODEL, RESULTS, REPORT):
        if (folder / name).exists():
            raise UserError(
                f"{folder} is not a run folder, and a run would overwrite its {name}. Choose another --out."
            )
    return None


def refuse_changes(folder: Path, saved: Config, wanted: Config) -> None:
    old, new = flatten(saved), flatten(wanted)
    free = FREE_ON_RESUME.split() + [name for name in ("batch_size", "steps") if new[name] is None]
    changes = [
        f"{flag(name)} {_typed(old.get(name))} (now {_typed(new.get(name))})"
        for name in old | new
        if old.get(name) != new.get(name) and name not in free
    ]
    if changes:
        raise UserError(f"{folder} holds a run with {', '.join(changes)}. Repeat its options, or choose another --out.")


def _typed(value: Any) -> str:
    """As on the command line."""
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The operating system frees the lock however its holder ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by forked workers
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another run is using {folder}. Wait for it, or choose another --out.") from None
        for name in (CONFIG, SPLIT, MODEL, RESULTS):
            remove_partial(folder / name)
        yield


def note_if_trained_on(folder: Path, data: str, scored: int) -> None:
    """A folder without splits is scored whole, training images and all."""
    if (folder / SPLIT).is_file() and read_record(folder).config.data == str(Path(data).absolute()):
        with reading(folder / SPLIT):
            counts = json.loads((folder / SPLIT).read_bytes())["counts"]
            if scored == sum(counts.values()):
                note(f"{folder} trained on {counts['train']:,} of these images. Its held-out score is in {RESULTS}.")
