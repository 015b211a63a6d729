"""Running a study's arms over seeds, and its table of results."""

import runpy
import statistics
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

from alexnet_jax.config import Config, changed
from alexnet_jax.console import note
from alexnet_jax.errors import UserError, users_code
from alexnet_jax.files import atomic
from alexnet_jax.report.study import plot_study
from alexnet_jax.runs.train import train
from alexnet_jax.store.folder import checked_path
from alexnet_jax.store.metrics import read_metrics
from alexnet_jax.training.studies import STUDIES, Changes, Study

HEADING = "| | Top-1 % | Training error % |"
TARGET_ERROR = 0.25  # the paper's yardstick of training speed


def load_study(name: str) -> Study:
    """A built-in study, or the one that a Python file calls `study`."""
    with users_code(name, "A study is a Python file that sets `study = Study(...)`."):
        study = runpy.run_path(name)["study"] if Path(name).is_file() else STUDIES.get(name)
    if not isinstance(study, Study):
        raise UserError(f"No study {name}. Give a file that sets `study = Study(...)`, or: {', '.join(STUDIES)}.")
    return study


def run_study(name: str, base: Config, seeds: int) -> str:
    """Train what is missing, write the table and the plot, and return the table.

    A run's folder is named by its changes, so studies that have an arm in common share its runs.
    """
    study, folder = load_study(name), checked_path(base.out or "runs/studies")
    configs = {arm: changed(base, changes) for arm, changes in study.arms.items()}
    page, plot = (folder / f"{Path(name).stem}.{kind}" for kind in ("md", "png"))
    if (taken := [path for path in (page, plot) if path.exists()]) and not _is_ours(page):
        raise UserError(f"{taken[0]} was not written by a study, and this one would replace it. Choose another --out.")
    runs: dict[str, list[Path]] = {arm: [] for arm in configs}
    for seed in range(base.seed, base.seed + seeds):
        for arm, changes in study.arms.items():
            note("", f"{study.title}: {arm}, seed {seed}")
            out = folder / _spelled(changes) / f"seed-{seed}"
            runs[arm].append(train(configs[arm], seed=seed, out=str(out)))

    text = table(study, runs)
    with atomic(page) as scratch:
        scratch.write_text(text + "\n", "utf-8")
    plot_study(plot, study.title, study.claim, runs)
    note("", f"Wrote {page} and {plot}")
    return text


def _spelled(changes: Changes) -> str:
    """As a folder's name, which has at most 255 bytes."""
    words = quote(",".join(f"{key}={changes[key]}" for key in sorted(changes)).replace(" ", ""), "=,") or "base"
    return words if len(words) <= 255 else f"{words[:240]}-{zlib.crc32(words.encode()):08x}"


def _is_ours(page: Path) -> bool:
    return page.is_file() and HEADING.encode() in page.read_bytes()


def table(study: Study, runs: dict[str, list[Path]]) -> str:
    """Mean ± standard deviation over the seeds, at the last step."""
    lines = [
        f"{study.title}. The claim: {study.claim}\n",
        f"{HEADING} Epochs to {TARGET_ERROR:.0%} | Seconds to {TARGET_ERROR:.0%} | Dead % |",
        "|---|---|---|---|---|---|",
    ]
    for arm, folders in runs.items():
        columns = zip(*(_figures(read_metrics(folder)) for folder in folders), strict=True)
        lines.append(f"| {' | '.join([arm, *map(_spread, columns)])} |")
    return "\n".join(lines)


def _figures(rows: list[dict[str, Any]]) -> tuple[float | None, ...]:
    training, scored = ([row for row in rows if key in row] for key in ("loss", "top1"))
    reached: dict[str, Any] = next((row for row in training if row["error"] <= TARGET_ERROR), {})
    top1, last = 100 * scored[-1]["top1"] if scored else None, training[-1]
    return top1, 100 * last["error"], reached.get("epoch"), reached.get("seconds"), 100 * last["dead"]


def _spread(values: tuple[float | None, ...]) -> str:
    found = [value for value in values if value is not None]
    if not found:
        return "–"
    text = f"{statistics.mean(found):.1f}" + (f" ± {statistics.stdev(found):.1f}" if len(found) > 1 else "")
    return text if len(found) == len(values) else f"{text} ({len(found)} of {len(values)})"
