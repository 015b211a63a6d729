"""alexnet eval, predict and report: the commands that take a trained model."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import alexnet_jax
from alexnet_jax.cli.options import MODEL, positive
from alexnet_jax.console import note, output, printable
from alexnet_jax.errors import UserError


def evaluate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{MODEL}; several make an ensemble")
    parser.add_argument("--data", required=True, help="anything that train takes")
    parser.add_argument("--split", choices=["train", "val", "test"], help="default: val, or test, or every image")
    parser.add_argument("--ten-crop", action="store_true", help="average the corners, the centre and their mirrors")
    parser.add_argument("--per-class", action="store_true", help="list every class's accuracy")
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--workers", type=int, choices=range(1025), metavar="N")
    parser.add_argument("--pack-dir")
    parser.add_argument("--fake-devices", type=positive, metavar="N")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)

    from alexnet_jax.inference import evaluation
    from alexnet_jax.parallel import cluster
    from alexnet_jax.store.folder import note_if_trained_on

    cluster.start(options.fake_devices)
    settings = {name: getattr(options, name) for name in ("split", "ten_crop", "batch_size", "workers", "pack_dir")}
    scores, unknown = evaluation.evaluate(
        [alexnet_jax.load(model) for model in options.models], options.data, **settings
    )
    for model in options.models:
        note_if_trained_on(Path(model), options.data, scores.count)
    if options.json:
        fields = {name: value for name, value in asdict(scores).items() if name not in ("confusions", "classes")}
        print(json.dumps(fields | {"unknown_classes": unknown}))
    else:
        output(str(scores), *scores.by_class(scores.classes if options.per_class else 10))


def predict(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("paths", nargs="+", type=Path, metavar="IMAGE|FOLDER", help="folders are searched in depth")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args(arguments)

    from alexnet_jax.data.images import find_pictures

    files: list[Path] = []
    for path in options.paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        files += find_pictures(path) if path.is_dir() else [path]
    if not files:
        raise UserError(f"There are no pictures in {options.paths[0]}.")
    unreadable: dict[Path, UserError] = {}
    tops = alexnet_jax.load(options.model).predict(files, skip=unreadable.__setitem__)
    if not tops:
        raise unreadable[files[0]]
    for path in sorted(unreadable):
        note(f"Skipped: {unreadable[path]}")
    rows = [
        {"file": str(f), "top": top} for f, top in zip([f for f in files if f not in unreadable], tops, strict=True)
    ]
    if options.json:
        print(json.dumps(rows))
        return
    for row in rows:
        print(printable(f"{row['file']}: " + ", ".join(f"{c['label']} {c['probability']:.1%}" for c in row["top"])))


def report(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the first gets the page; all get curves")
    parser.add_argument("--data", help="where the run's data is now, if it has moved")
    options = parser.parse_args(arguments)

    from alexnet_jax.report.page import write_report

    print(printable(f"Wrote {write_report(options.runs, options.data)}"))
