"""The paper's comparisons: tables of config overrides, run over seeds."""

import runpy
import statistics
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import alexnet_jax
from alexnet_jax.config import Config, override, validate
from alexnet_jax.console import note
from alexnet_jax.errors import UserError, users_code
from alexnet_jax.files import atomic

type Changes = dict[str, Any]  # by dotted name, as on the command line


@dataclass(frozen=True)
class Study:
    title: str
    claim: str
    arms: dict[str, Changes]


NO_AUGMENTATION = {"augment.flip": False, "augment.translate": 0}
UNREGULARISED = NO_AUGMENTATION | {"model.dropout": 0.0}
FAST = {"model.batch_norm": True, "optimizer.name": "nesterov", "learning_rate": 0.1, "reference_batch": 125}
FAST |= {"schedule.kind": "cosine", "label_smoothing": 0.1, "average": 0.999, "epochs": 8}
LARS = {"optimizer.name": "lars", "learning_rate": 2, "optimizer.bias_rate": 0.02}
HEADING = "| | Top-1 % | Training error % |"
TARGET_ERROR = 0.25  # the paper's yardstick of training speed

STUDIES = {
    "relu": Study(
        "ReLU against tanh",
        "ReLUs reach 25% training error on CIFAR-10 six times sooner.",
        {"ReLU": UNREGULARISED, "tanh": UNREGULARISED | {"model.activation": "tanh"}},
    ),
    "lrn": Study(
        "Local response normalisation",
        "It lowers top-1 error by 1.4 points on ImageNet, and from 13% to 11% on CIFAR-10.",
        {"without": {}, "with": {"model.lrn": "paper"}},
    ),
    "pooling": Study(
        "Overlapping pooling",
        "It lowers top-1 error by 0.4 points on ImageNet.",
        {"overlapping": {}, "plain": {"model.pooling": "plain"}},
    ),
    "dropout": Study(
        "Dropout",
        "Without it the network overfits substantially. With it, converging takes about twice the steps.",
        {"with": NO_AUGMENTATION, "without": UNREGULARISED},
    ),
    "augmentation": Study(
        "Shifts and flips", "Without them the network overfits substantially.", {"with": {}, "without": NO_AUGMENTATION}
    ),
    "towers": Study(
        "Two towers against one",
        "Two towers lower top-1 error by 1.7 points against one tower with half the filters in conv1 to conv4.",
        {"two": {"model.towers": 2}, "one, half as wide": {"model.filters": (16, 32, 48, 48, 64)}, "one, as wide": {}},
    ),
    "initialisation": Study(
        "Initialisation",
        "Gaussians of 0.01, with biases of 1 in most layers, speed up early learning by keeping ReLUs active.",
        {"He": {}, "PyTorch": {"model.init": "pytorch"}, "paper": {"model.init": "paper"}},
    ),
    "fast": Study(
        "The parts of imagenet_fast",
        "Each part helps, and LARS does better than plain momentum at eight times the batch.",
        {
            "all": FAST,
            "LRN for batch norm": FAST | {"model.batch_norm": False, "model.lrn": "convnet", "learning_rate": 0.025},
            "no warm-up": FAST | {"schedule.warmup": 0.0},
            "steps for cosine": FAST | {"schedule.kind": "steps", "schedule.milestones": (0.33, 0.67)},
            "no smoothing": FAST | {"label_smoothing": 0.0},
            "no averaging": FAST | {"average": 0.0},
            "batch × 8": FAST | {"batch_size": 1000},
            "batch × 8, LARS": FAST | LARS | {"batch_size": 1000},
        },
    ),
}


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
    study, folder = load_study(name), Path(base.out or "runs/studies")
    configs = {arm: validate(override(base, changes)) for arm, changes in study.arms.items()}
    page, plot = (folder / f"{Path(name).stem}.{kind}" for kind in ("md", "png"))
    if (taken := [path for path in (page, plot) if path.exists()]) and not _is_ours(page):
        raise UserError(f"{taken[0]} was not written by a study, and this one would replace it. Choose another --out.")
    runs: dict[str, list[Path]] = {arm: [] for arm in configs}
    for seed in range(base.seed, base.seed + seeds):
        for arm, changes in study.arms.items():
            note(f"\n{study.title}: {arm}, seed {seed}")
            out = folder / _spelled(changes) / f"seed-{seed}"
            runs[arm].append(alexnet_jax.train(configs[arm], seed=seed, out=str(out)))

    from alexnet_jax.report.study import plot_study

    text = table(study, runs)
    with atomic(page) as scratch:
        scratch.write_text(text + "\n", "utf-8")
    plot_study(plot, study.title, study.claim, runs)
    note(f"\nWrote {page} and {plot}")
    return text


def _spelled(changes: Changes) -> str:
    """As a folder's name, which has at most 255 bytes."""
    words = quote(",".join(f"{key}={changes[key]}" for key in sorted(changes)).replace(" ", ""), "=,") or "base"
    return words if len(words) <= 255 else f"{words[:240]}-{zlib.crc32(words.encode()):08x}"


def _is_ours(page: Path) -> bool:
    return page.is_file() and HEADING.encode() in page.read_bytes()


def table(study: Study, runs: dict[str, list[Path]]) -> str:
    """Mean ± standard deviation over the seeds, at the last step."""
    from alexnet_jax.store.metrics import read_metrics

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
