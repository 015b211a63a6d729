"""A study's tables: each arm's figures over its seeds, and which gaps between arms are more than noise."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from scipy.special import ndtri, stdtrit

from alexnet_jax.inference.results import read_results
from alexnet_jax.store.folder import is_finished, read_record
from alexnet_jax.store.metrics import read_metrics

HEADING = "| | Top-1 % | Training error % |"
TARGET_ERROR = 0.25  # the paper's yardstick of training speed
QUANTILE = 0.975  # for intervals of 95%


@dataclass(frozen=True)
class Arm:
    """Each list has a value for each seed that gave one. Accuracies and errors are percentages, at the last step."""

    seeds: int
    top1: list[float]
    error: list[float]
    epochs: list[float]  # to the target error
    seconds: list[float]  # likewise
    dead: list[float]
    scored: int  # held-out images
    row_epochs: float  # between two rows of the log

    @property
    def slowness(self) -> tuple[float, float]:
        """For sorting: the epochs to the target error, and then the last error."""
        epochs, error = (statistics.mean(x) if len(x) == self.seeds else math.inf for x in (self.epochs, self.error))
        return epochs, error


def read_arm(folders: Sequence[Path]) -> Arm:
    """From a run folder for each seed. Those that did not finish give no figures."""
    finished = [folder for folder in folders if is_finished(folder)]
    logs = [read_metrics(folder) for folder in finished]
    training, scores = ([[row for row in log if key in row] for log in logs] for key in ("loss", "top1"))
    reached = [next((row for row in rows if row["error"] <= TARGET_ERROR), None) for rows in training]
    return Arm(
        seeds=len(folders),
        top1=[100 * rows[-1]["top1"] for rows in scores if rows],
        error=[100 * rows[-1]["error"] for rows in training],
        epochs=[row["epoch"] for row in reached if row],
        seconds=[row["seconds"] for row in reached if row],
        dead=[100 * rows[-1]["dead"] for rows in training],
        scored=read_results(finished[0])["scores"][scores[0][-1]["split"]]["count"] if any(scores) else 0,
        row_epochs=max((rows[0]["epoch"] for rows in training), default=0),
    )


def scale(folder: Path) -> str:
    """A run's size, in words."""
    record = read_record(folder)
    config, parameters = record.config, sum(node.size for node in record.network.nodes)
    return (
        f"{parameters:,} parameters, and {config.steps:,} steps of {config.batch_size} "
        f"on {record.examples:,} training images"
    )


def figures(arms: dict[str, Arm]) -> list[str]:
    """The lines of a table of means ± standard deviations over the seeds."""
    lines = [f"{HEADING} Epochs to {TARGET_ERROR:.0%} | Seconds to {TARGET_ERROR:.0%} | Dead % |", "|---" * 6 + "|"]
    for name, arm in arms.items():
        cells = [_spread(values, arm.seeds) for values in (arm.top1, arm.error, arm.epochs, arm.seconds, arm.dead)]
        diverged = arm.seeds - len(arm.error)
        lines.append(_row(f"{name} ({diverged} of {arm.seeds} diverged)" if diverged else name, *cells))
    return lines


def verdicts(arms: dict[str, Arm], comparisons: Iterable[tuple[str, str]]) -> list[str]:
    """The lines of a table of each arm's gaps from its control. Arms have the same number of seeds."""
    if any(arm.seeds < 2 for arm in arms.values()):
        return ["One seed does not show how much runs vary, so there is no verdict. Give --seeds 2 or more."]
    lines = [f"| | Against | Top-1, in points | Epochs to {TARGET_ERROR:.0%} |", "|---" * 4 + "|"]
    for name, control in comparisons:
        a, b = arms[name], arms[control]
        accuracy = speed = "–"
        if len(a.top1) == len(b.top1) == a.seeds:
            images = ndtri(QUANTILE) * math.hypot(_sampling_error(a), _sampling_error(b))
            images += 100 / min(a.scored, b.scored)  # Yates's correction: a score moves in whole images
            accuracy = _gap(a.top1, b.top1, images, "lower", "higher")
        if len(a.epochs) == len(b.epochs) == a.seeds:
            speed = _gap(a.epochs, b.epochs, max(a.row_epochs, b.row_epochs), "sooner", "later")
        lines.append(_row(name, control, accuracy, speed))
    return [*lines, "", "Each gap has its 95% interval, from the seeds' spread and the number of held-out images."]


def _gap(arm: list[float], control: list[float], other_noise: float, less: str, more: str) -> str:
    """Student's interval for the difference of two means, widened by noise that the seeds' spread does not show."""
    gap, seeds = statistics.mean(arm) - statistics.mean(control), len(arm)
    standard_error = math.sqrt((statistics.variance(arm) + statistics.variance(control)) / seeds)
    margin = math.hypot(stdtrit(2 * seeds - 2, QUANTILE) * standard_error, other_noise)
    verdict = "within the noise" if round(abs(gap), 1) <= round(margin, 1) else less if gap < 0 else more
    return f"{gap:+.1f} ± {margin:.1f}: {verdict}"


def _sampling_error(arm: Arm) -> float:
    """The standard error of top-1 that comes from the choice of images, which all seeds share.

    One right and one wrong answer are added (Agresti and Caffo), so that a perfect score on a few images has one too.
    """
    images = arm.scored + 2
    right = (statistics.mean(arm.top1) / 100 * arm.scored + 1) / images
    return 100 * math.sqrt(right * (1 - right) / images)


def _spread(values: list[float], seeds: int) -> str:
    if not values:
        return "–"
    text = f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")
    return text if len(values) == seeds else f"{text} ({len(values)} of {seeds})"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
