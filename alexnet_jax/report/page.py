"""A run's report: one HTML page that needs no network and no script."""

from collections.abc import Sequence
from pathlib import Path

from alexnet_jax.files import atomic
from alexnet_jax.report.curves import chart
from alexnet_jax.runs.folder import REPORT
from alexnet_jax.runs.metrics import read_metrics


def write_report(folders: Sequence[Path], data: str | None = None) -> Path:
    logs = [read_metrics(folder) for folder in folders]
    keys = ("loss", "top1", "learning_rate", "images_per_second")
    charts = "".join(f"<h2>{key}</h2>{chart(logs, [key], 'epoch')}" for key in keys)
    with atomic(folders[0] / REPORT) as scratch:
        scratch.write_text(f'<!doctype html>\n<meta name="generator" content="alexnet-jax">{charts}', "utf-8")
    return folders[0] / REPORT
