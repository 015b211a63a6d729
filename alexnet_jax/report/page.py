"""A run's report: one HTML page that needs no network and no script."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
import xxhash
from markupsafe import Markup

from alexnet_jax.config import Config, flatten
from alexnet_jax.console import note, printable
from alexnet_jax.data.dataset import Dataset
from alexnet_jax.data.names import display_name
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic
from alexnet_jax.model.layers import CLASSIFIER, Tanh
from alexnet_jax.report import findings
from alexnet_jax.report.probe import SATURATED, probe
from alexnet_jax.report.run import Run, read_runs
from alexnet_jax.store.folder import REPORT
from alexnet_jax.store.models import read_model

SIGNATURE = Markup('<meta name="generator" content="alexnet-jax">')

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "number": "{:,.0f}".format,
    "percent": "{:.1%}".format,
    "clock": lambda seconds: timedelta(seconds=round(seconds)),
}


def write_report(folders: Sequence[Path], data: str | Dataset | None = None) -> Path:
    """The first run's page, with every run's curves. `data` is for data that has moved or is already open."""
    runs, path = read_runs(folders), folders[0] / REPORT
    earlier = path.read_text("utf-8", "replace") if path.is_file() else ""
    if path.exists() and SIGNATURE not in earlier[:500]:
        raise UserError(f"{path} was not written by alexnet, so it is left as it is. Move it to get a report.")
    dataset = _open_data(runs[0], data)
    with ThreadPoolExecutor(1) as pool:  # XLA compiles and runs without the GIL
        curves = pool.submit(_curves, runs)
        model = _model_sections(runs[0], dataset, earlier)
    page = TEMPLATES.get_template("page.html").render(
        signature=SIGNATURE, runs=runs, model=model, **curves.result(), **_settings(runs)
    )
    try:
        with atomic(path) as scratch:
            scratch.write_text(page, "utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Copy the run to a place that has room.") from error
    return path


def _curves(runs: list[Run]) -> dict[str, Any]:
    from alexnet_jax.report.curves import chart, colour  # matplotlib's import is most of the time

    against = "epoch" if any(run.last("epoch") >= 1 for run in runs) else "step"
    top5 = all(len(run.record.classes) > 5 for run in runs)
    wanted = {
        "Loss": {"loss": "training", "eval_loss": "held out"},
        "Held-out accuracy": {"top1": "top-1"} | ({"top5": "top-5"} if top5 else {}),
        "Learning rate": {"learning_rate": ""},
        "Images a second": {"images_per_second": ""},
    }
    charts = []
    for title, lines in wanted.items():
        if keys := [key for key in lines if any(run.logged(key) for run in runs)]:
            svg = chart([run.log for run in runs], keys, against)
            charts.append((title, [lines[key] for key in keys], Markup(svg)))
    return {"charts": charts, "colour": colour, "top5": top5}


def _settings(runs: list[Run]) -> dict[str, Any]:
    configs, defaults = [flatten(run.record.config) for run in runs], flatten(Config())
    varied = [k for k in configs[0] if k not in ("name", "out") and any(c.get(k) != configs[0][k] for c in configs)]
    return {
        "settings": configs[0],
        "chosen": {key: value for key, value in configs[0].items() if value != defaults.get(key)},
        "differences": [{key: config.get(key) for key in varied} for config in configs],
    }


def _model_sections(run: Run, dataset: Dataset | None, earlier: str) -> Markup:
    """All that rests on the weights. If the data is gone, an earlier page on the same weights stands in."""
    try:
        trained = read_model(run.folder)
    except UserError as error:
        return Markup("<p class=absent>{}</p>").format(printable(str(error)))
    stamp = xxhash.xxh3_64_hexdigest(trained.params[CLASSIFIER]["kernel"].tobytes())
    if not dataset and (kept := re.search(f"<!-- {stamp} -->.*<!-- {stamp} -->", earlier, re.DOTALL)):
        note("The figures that need images are kept from the earlier report.")
        return Markup(kept[0])

    split = next((name for name in ("val", "test") if name in (dataset.splits if dataset else run.scores)), "")
    train, held = probe(trained, dataset.splits["train"], dataset.splits.get(split)) if dataset else (None, None)
    sections = TEMPLATES.get_template("model.html").render(
        findings=findings,
        synthetic=run.record.config.data == "synthetic",
        names=[display_name(name) for name in run.record.classes],
        kernel=trained.params["conv1"]["kernel"],
        saturated=SATURATED if Tanh() in trained.network.trunk else None,
        feature_layer=trained.network.nodes[-2].name.partition("_")[0],
        split=split,
        train=train,
        held=held,
        confusions=findings.confusions(run.scores.get(split, {}).get("confusions"), held),
    )
    return Markup(f"<!-- {stamp} -->\n{sections}\n<!-- {stamp} -->" if dataset else sections)


def _open_data(run: Run, data: str | Dataset | None) -> Dataset | None:
    if run.record.config.data == "synthetic":
        return None
    try:
        return data if isinstance(data, Dataset) else run.open_data(data)
    except UserError:
        if data:
            raise
        note(f"The run's images are no longer at {run.record.config.data}. Say where they are with --data.")
        return None
