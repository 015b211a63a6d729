"""A study's plot: its arms over their seeds, beside the paper's claim."""

import textwrap
from pathlib import Path

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from alexnet_jax.console import printable
from alexnet_jax.files import atomic
from alexnet_jax.report.curves import INK, colour, draw
from alexnet_jax.store.metrics import read_metrics

PANELS = {"loss": "Training loss", "top1": "Held-out top-1"}


def plot_study(path: Path, title: str, claim: str, arms: dict[str, list[Path]]) -> None:
    """Write a PNG. `arms` gives each arm's run folders, one for each seed."""
    figure = study_figure(title, claim, arms)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110, bbox_inches="tight", pad_inches=0.15)


def study_figure(title: str, claim: str, arms: dict[str, list[Path]]) -> Figure:
    logs = [[read_metrics(folder) for folder in folders] for folders in arms.values()]
    figure = Figure(figsize=(8, 3.2))
    panels = figure.subplots(1, 2, gridspec_kw={"left": 0.05, "right": 1, "bottom": 0.16, "top": 0.8, "wspace": 0.16})
    for axes, (key, heading) in zip(panels, PANELS.items(), strict=True):
        draw(axes, logs, [key])
        axes.set_title(heading, loc="left", size=10)
    names = [_literal(f"{name} ({len(seeds)} seed{'s' * (len(seeds) != 1)})") for name, seeds in arms.items()]
    lines = [Line2D([], [], color=colour(index)) for index in range(len(arms))]
    panels[1].legend(lines, names, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False, fontsize=9)
    figure.text(0, 0.93, _literal(title), size=12, weight="bold")
    caption = [*textwrap.wrap(claim, 125), "Lines are means over seeds, and shading is their range."]
    figure.text(0, 0, "\n".join(map(_literal, caption)), va="top", size=9, color=INK, linespacing=1.5)
    return figure


def _literal(text: str) -> str:
    """With nothing that matplotlib would take for mathematics, and what its font lacks spelled out."""
    glyphs = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    spelled = (c if ord(c) in glyphs else ascii(c)[1:-1] for c in printable(text))
    return "".join(spelled).replace("$", r"\$")
