"""alexnet prepare and alexnet cache."""

import argparse
import json
import os
from dataclasses import asdict

from alexnet_jax.cli.options import with_config
from alexnet_jax.console import output


def prepare(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="DATA", help="a folder, an archive, tfds:NAME, cifar10 or shapes")
    parser.add_argument("--json", action="store_true")
    options, config = with_config(parser, arguments, default="finetune")

    from alexnet_jax.runs.settle import prepare_data

    data = prepare_data(config, options.source)
    if not options.json:
        output(*data.summary(), f"Pack: {data.path}")
        return
    skipped = [name for split in data.with_copies.values() for name in split.skipped]
    summary = {
        "classes": data.classes,
        "splits": {name: len(split) for name, split in data.splits.items()},
        "counts": data.counts(),
        "labels_from": data.labels_from,
        "left_out": data.left_out,
        "not_scored": data.not_scored(),
        "skipped": len(skipped),
        "skipped_files": skipped,
        "pack": str(data.path),
    }
    print(json.dumps(summary))


def cache(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--clean", action="store_true", help="remove what no unfinished run needs")
    parser.add_argument("--pack-dir", metavar="FOLDER", help="the packs in this folder, instead of the cache")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if options.pack_dir and not os.path.isdir(os.path.expanduser(options.pack_dir)):  # noqa: PTH111, PTH112
        parser.error(f"--pack-dir {options.pack_dir} is not a folder")

    from alexnet_jax.data.cache import clean, contents

    removed = clean(options.pack_dir) if options.clean else []
    entries = contents(options.pack_dir)
    if options.json:
        print(json.dumps({"entries": list(map(asdict, entries)), "removed": list(map(asdict, removed))}, default=str))
        return
    lines = []
    for entry in entries:
        lines.append(f"{entry.bytes / 1e6:10,.1f} MB  {entry.path}")
        kind = entry.kind + (f" of {entry.source}" if entry.source else "")
        lines.append(f"{'':15}{kind}; " + (f"kept, as {entry.kept}" if entry.kept else "no run needs it"))
        for run in entry.runs:
            lost = " (not there now: moved, not mounted or deleted. If deleted, delete the pack yourself)"
            lines.append(f"{'':17}{run}{'' if os.path.isdir(run) else lost}")  # noqa: PTH112 (which never raises)
    total, spare = (sum(e.bytes for e in entries if every or not e.kept) / 1e6 for every in (True, False))
    if options.clean:
        lines.append(f"Removed {sum(entry.bytes for entry in removed) / 1e6:,.1f} MB, and kept {total:,.1f} MB.")
    else:
        lines.append(f"{total:,.1f} MB in all, of which --clean would remove {spare:,.1f} MB.")
    output(*lines)
