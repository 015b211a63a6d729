"""Logged numbers against time, drawn the same way on the page and in a study's plot."""

import io
import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

type Log = list[dict[str, Any]]  # the rows of one metrics.jsonl
type SeedLogs = Sequence[Log]  # runs that differ only in their seed

COLOURS = ("#2563a8", "#d9730d", "#1f8a70", "#b5446e", "#7a5cc4", "#8a6d1d", "#3aa6c9", "#555b66")
INK, RULE = "#5c6370", "#e6e4df"
MOST_POINTS = 300


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def series(log: Log, key: str, against: str) -> np.ndarray:
    """(2, points). Neighbours in a long log are averaged."""
    points = np.array([(row[against], row[key]) for row in log if key in row], float).reshape(-1, 2)
    if len(points) > MOST_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, MOST_POINTS)])
    return points.T


def over_seeds(arm: SeedLogs, key: str, against: str) -> tuple[np.ndarray, np.ndarray]:
    """The times (points,) that every seed has reached, and the values (seeds, points) at them."""
    seeds = [points for log in arm if (points := series(log, key, against)).size]
    if not seeds:
        return np.empty(0), np.empty((0, 0))
    times = min((x for x, _ in seeds), key=max)
    return times, np.array([np.interp(times, x, y) for x, y in seeds])


def by_stage(arm: SeedLogs) -> list[SeedLogs]:
    """Each stage's training rows apart, since speeds and learning rates jump between them; and the evaluations."""

    def part(row: dict[str, Any]) -> Any:
        return None if "split" in row else row.get("stage", 0)

    parts = dict.fromkeys(part(row) for log in arm for row in log)
    return [[[row for row in log if part(row) == name] for log in arm] for name in parts]


def draw(axes: Axes, arms: Sequence[SeedLogs], keys: Sequence[str], against: str = "epoch") -> None:
    """Each arm's mean in its colour, with the range shaded. A second key is dashed."""
    for index, arm in enumerate(arms):
        for (key, dashes), part in itertools.product(zip(keys, ("-", (0, (2, 1.5))), strict=False), by_stage(arm)):
            times, values = over_seeds(part, key, against)
            if not times.size:
                continue
            marker = "o" if len(times) <= 12 else ""
            axes.plot(times, values.mean(0), color=colour(index), ls=dashes, marker=marker, ms=3, clip_on=False)
            if len(values) > 1:
                axes.fill_between(times, values.min(0), values.max(0), color=colour(index), alpha=0.18, lw=0)
    axes.set_xlim(left=0)
    if keys[0] == "top1":  # a few points of accuracy are not blown up to fill the plot
        low, high = axes.dataLim.intervaly.clip(0, 1) if axes.lines else (0, 1)
        axes.set_ylim(max(low - 0.03, 0), min(high + 0.03, 1))
    else:
        axes.set_ylim(0, 1.06 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.set_xlabel(against, color=INK, size=9, labelpad=2)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=against == "step"))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    if keys[0] == "images_per_second" and 0 < 10 * axes.dataLim.y0 < axes.dataLim.y1:  # or the slow stage lies on zero
        axes.set_ylim(10 ** np.floor(np.log10(axes.dataLim.y0)), 1.2 * axes.dataLim.y1)
        axes.set_yscale("log")
        axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.0%}" if keys[0] == "top1" else "{x:,g}")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(INK)
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.grid(axis="y", color=RULE)
    axes.set_axisbelow(True)


def chart(logs: Sequence[Log], keys: Sequence[str], against: str) -> str:
    """One <svg>. It holds no name of the user's: titles and legends are the page's own text."""
    figure = Figure(figsize=(4.4, 2.3))
    draw(figure.add_axes((0.125, 0.16, 0.845, 0.8)), [[log] for log in logs], keys, against)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": keys[0]}), io.StringIO() as file:
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        return "<svg" + file.getvalue().partition("<svg")[2]
