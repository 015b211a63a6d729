"""A run's report: one HTML page that needs no network and no script, and that is safe to send."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash
from markupsafe import Markup

from alexnet_jax.config import Config, flatten
from alexnet_jax.console import note
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.names import display_name
from alexnet_jax.errors import UserError
from alexnet_jax.inference.checking import Check, check_dataset
from alexnet_jax.inference.classifier import Classifier
from alexnet_jax.inference.results import CHOSEN
from alexnet_jax.model.layers import CLASSIFIER, Conv, Tanh
from alexnet_jax.report import findings
from alexnet_jax.report.html import PRIVATE, TEMPLATES, earlier_page, keep_photos, private, shareable, write_page
from alexnet_jax.report.probe import SATURATED, probe
from alexnet_jax.report.run import Run, read_runs
from alexnet_jax.store.folder import REPORT
from alexnet_jax.store.models import read_model
from alexnet_jax.store.seen import run_data

MOST_CHECKED = 20_000  # images. More would make a report take minutes


def write_report(
    folders: Sequence[str | Path], data: str | Dataset | None = None, *, self_contained: bool = False
) -> Path:
    """Write the first run's page, with every run's curves, and return its path.

    It holds no photo, file name or path unless it is `self_contained`: those go into a private folder beside it.
    `data` is for data that has moved or is already open.
    """
    runs = read_runs([Path(folder) for folder in folders])
    path, whole_path = runs[0].folder / REPORT, runs[0].folder / PRIVATE / REPORT
    earlier = earlier_page(whole_path) + earlier_page(path)
    dataset = _open_data(runs[0], data)
    with ThreadPoolExecutor(1) as pool:  # XLA compiles and runs without the GIL
        curves = pool.submit(_curves, runs)
        model = _model_sections(runs[0], dataset, earlier)
    parts = {"runs": runs, "model": model, "chosen_remark": CHOSEN} | curves.result() | _settings(runs)
    whole, shared = (TEMPLATES.get_template("page.html").render(parts, whole=whole) for whole in (True, False))
    shared, photos = shareable(shared)
    try:
        whole_path.parent.mkdir(0o700, exist_ok=True)
        write_page(whole_path, whole, owner_only=True)
        keep_photos(whole_path.parent, photos)
        write_page(path, whole if self_contained else shared)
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
        "settings": {key: _setting(key, value) for key, value in configs[0].items()},
        "chosen": {key: _setting(key, value) for key, value in configs[0].items() if value != defaults.get(key)},
        "differences": [{key: _setting(key, config.get(key)) for key in varied} for config in configs],
    }


def _setting(key: str, value: Any) -> Any:
    """Private if it names a file or holds a path, as the description of a user's object may."""
    names_file = key in ("data", "init", "out", "pack_dir") and value not in (None, "synthetic", "torchvision")
    return private(value) if names_file or "/" in str(value) else value


def _model_sections(run: Run, dataset: Dataset | None, earlier: str) -> Markup:
    """All that rests on the weights. If data is missing, an earlier page on the same weights stands in."""
    splits = dataset.splits if dataset else {}
    if not (complete := dataset and dataset.fingerprint == run.record.fingerprint):
        splits = {name: split for name, split in splits.items() if name != "val"}  # `fit` was given another
    try:
        trained = read_model(run.folder)
        stamp = xxhash.xxh3_64_hexdigest(trained.params[CLASSIFIER]["kernel"].tobytes())
        if not complete and (kept := re.search(f"<!-- {stamp} -->.*?<!-- {stamp} -->", earlier, re.DOTALL)):
            note("The figures that need images are kept from the earlier report.")
            return Markup(kept[0])
        split = next((name for name in ("val", "test") if name in (splits or run.scores)), "")
        train = held = None
        if dataset:
            train, held = probe(Classifier(trained), splits["train"], splits.get(split))
    except UserError as error:
        return Markup('<p class="absent">The run has no model to show. {}</p>').format(private(error))
    first = next((node for node in trained.network.nodes if isinstance(node.layer, Conv)), None)
    sections = TEMPLATES.get_template("model.html").render(
        findings=findings,
        source={"synthetic": "noise", None: "memory"}.get(run.record.config.data, "files"),
        names=[display_name(name) for name in run.record.classes],
        kernel=trained.params[first.name]["kernel"] if first and first.input[-1] == 3 else None,
        saturated=SATURATED if Tanh() in trained.network.trunk else None,
        feature_layer=trained.network.nodes[-2].block,
        split=split,
        train=train,
        held=held,
        confusions=findings.confusions(run.scores.get(split, {}).get("confusions"), held),
        check=_check_labels(run, dataset) if dataset and run.record.config.init else None,
    )
    return Markup(f"<!-- {stamp} -->\n{sections}\n<!-- {stamp} -->" if complete else sections)


def _check_labels(run: Run, dataset: Dataset) -> Check | Markup:
    """By the weights that the run started from, since its own have learnt the wrong labels. Or why not."""
    record = run.record
    if record.examples > MOST_CHECKED:
        return Markup("With this many images, that is left to <code>alexnet check</code>.")
    try:
        start = read_model(str(record.config.init))
        network = replace(start.network, image_size=record.network.image_size)
        return check_dataset(dataset, replace(start, network=network, preprocessing=record.preprocessing))
    except UserError as error:
        return Markup("That needs the weights that the run started from. {}").format(private(error))


def _open_data(run: Run, data: str | Dataset | None) -> Dataset | None:
    source = run.record.config.data
    if source == "synthetic" or not (data or source):
        return None
    if isinstance(data, Dataset):
        return data
    try:
        return run_data(run.record, str(data) if data else None)
    except UserError:
        if data:
            raise
        note(f"The run's images are no longer at {source}. Say where they are with --data.")
        return None
