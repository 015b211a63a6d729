"""alexnet eval, predict, check and report: the commands that take a trained model."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import alexnet_jax
from alexnet_jax.cli.options import MODEL, positive
from alexnet_jax.config import Input, flag
from alexnet_jax.console import note, output, progress
from alexnet_jax.errors import UserError

CLASSES = "the names of the model's outputs, one a line and in order"
SOURCE_FIELDS = {
    "file_column": "the column of a table that names the pictures",
    "label_column": "the column that holds their labels",
    "split_column": "the column that holds their splits",
    "class_depth": "how many folders down the classes lie",
}


def evaluate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{MODEL}; several make an ensemble")
    parser.add_argument("--data", required=True, help="anything that train takes")
    parser.add_argument("--split", choices=["train", "val", "test"], help="default: val, or test, or every image")
    parser.add_argument("--include-trained", action="store_true", help="also score images that the model trained on")
    parser.add_argument("--ten-crop", action="store_true", help="average the corners, the centre and their mirrors")
    parser.add_argument("--per-class", action="store_true", help="list every class's accuracy")
    parser.add_argument("--classes", metavar="FILE", help=CLASSES)
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--workers", type=int, choices=range(1025), metavar="N")
    parser.add_argument("--fake-devices", type=positive, metavar="N")
    parser.add_argument("--json", action="store_true")
    _add_data_flags(parser)
    options = parser.parse_args(arguments)
    _spare_gpu_memory()

    from alexnet_jax.inference import evaluation
    from alexnet_jax.parallel import cluster

    cluster.start(options.fake_devices)
    names = ("split", "ten_crop", "include_trained", "batch_size", "workers", "pack_dir")
    models = [alexnet_jax.load(model, options.classes) for model in options.models]
    result = evaluation.evaluate(models, options.data, input=_input(options), **{n: vars(options)[n] for n in names})
    if options.json:
        print(json.dumps(result.to_json()))
    else:
        output(str(result), *result.scores.by_class(result.scores.classes if options.per_class else 10))


def predict(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("paths", nargs="+", type=Path, metavar="IMAGE|FOLDER", help="folders are searched in depth")
    parser.add_argument("--top", type=positive, default=5, metavar="K", help="classes for each picture (default: 5)")
    parser.add_argument("--features", type=_home, metavar="OUT.npz", help="also write what the classifier reads")
    parser.add_argument("--explain", type=_home, metavar="FOLDER", help="also write a Grad-CAM picture for each")
    parser.add_argument("--classes", metavar="FILE", help=CLASSES)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument("--csv", action="store_true", help="print a heading, and a row for each picture")
    options = parser.parse_intermixed_args(arguments)
    _spare_gpu_memory()

    from alexnet_jax.inference import outputs
    from alexnet_jax.inference.pictures import list_pictures

    if missing := [path for path in options.paths if not path.exists()]:
        hint = f" To write the answers there, use > {missing[0]}" * (missing[0].suffix in (".csv", ".json"))
        raise UserError(f"{missing[0]} does not exist.{hint}")
    if not (files := list_pictures(options.paths)):
        raise UserError(f"There are no pictures in {options.paths[0]}.")
    if options.features:
        outputs.check_features_path(options.features)
    model, unreadable = alexnet_jax.load(options.model, options.classes), dict[Path, UserError]()
    asked = {"top": options.top, "features": bool(options.features), "explain": bool(options.explain)}
    rows, features = list[dict[str, Any]](), []
    with progress("Predicting", len(files)) as advance:
        for answer in model.answers(files, unreadable.__setitem__, **asked):
            rows.append({"file": str(answer.picture), "top": answer.top})
            features.append(answer.features)
            if answer.explanation:
                options.explain.mkdir(parents=True, exist_ok=True)
                rows[-1]["explanation"] = str(outputs.explanation_path(options.explain, len(rows), answer.picture))
                answer.explanation.save(rows[-1]["explanation"], compress_level=1)
            advance(1)
    if not rows:
        raise unreadable[files[0]]
    for error in unreadable.values():
        note(f"Skipped: {error}")
    if options.features:
        outputs.write_features(options.features, [row["file"] for row in rows], features)
    if options.explain:
        note(f"The Grad-CAM pictures are in {options.explain}, numbered in the order of the answers.")
    if options.json:
        print(json.dumps(rows))
    elif options.csv:
        outputs.write_csv(sys.stdout, rows)
    else:
        output(*(f"{r['file']}: " + ", ".join(f"{c['label']} {c['probability']:.1%}" for c in r["top"]) for r in rows))


def check(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("data", metavar="DATA", help="anything that train takes")
    parser.add_argument("--model", help=f"whose convolutions judge the labels: {MODEL} (the default)")
    parser.add_argument("--out", type=_home, metavar="PAGE.html", help="default: check-NAME.html, outside the data")
    parser.add_argument("--json", action="store_true")
    _add_data_flags(parser)
    options = parser.parse_args(arguments)
    _spare_gpu_memory()

    from alexnet_jax.inference import checking
    from alexnet_jax.report.check import page_path, write_check

    page = page_path(options.data, options.out)
    result = checking.check(options.data, options.model, input=_input(options), pack_dir=options.pack_dir)
    write_check(result, options.data, page)
    if options.json:
        print(json.dumps(result.to_json() | {"page": str(page)}))
    else:
        output(*result.summary(), "", f"The pictures are in {page}")


def report(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the first gets the page; all get curves")
    parser.add_argument("--data", help="where the run's data is now, if it has moved")
    parser.add_argument("--self-contained", action="store_true", help="put photos, file names and paths in the page")
    options = parser.parse_args(arguments)
    _spare_gpu_memory()

    from alexnet_jax.report.page import write_report

    output(f"Wrote {write_report(options.runs, options.data, self_contained=options.self_contained)}")


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pack-dir")
    for name, meaning in SOURCE_FIELDS.items():
        kind = positive if name == "class_depth" else str
        parser.add_argument(flag(f"input.{name}"), dest=name, type=kind, help=meaning)


def _input(options: argparse.Namespace) -> Input | None:
    given = {name: value for name in SOURCE_FIELDS if (value := getattr(options, name)) is not None}
    return Input(**given) if given else None


def _home(path: str) -> Path:
    """A shell leaves the tilde in --flag=~/path."""
    return Path(path).expanduser()


def _spare_gpu_memory() -> None:
    """JAX would take three quarters of every GPU as it starts, which a run in training may need."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
