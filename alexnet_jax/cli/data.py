"""alexnet prepare."""

import argparse
import json

from alexnet_jax.cli.options import with_config
from alexnet_jax.console import printable


def prepare(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("source", metavar="DATA", help="a folder, an archive, tfds:NAME, cifar10 or shapes")
    parser.add_argument("--json", action="store_true")
    options, config = with_config(parser, arguments, default="finetune")

    from alexnet_jax.training.job import prepare_data

    data = prepare_data(config, options.source)
    splits = {name: len(split) for name, split in data.splits.items()}
    skipped = [name for split in data.splits.values() for name in split.skipped]
    if options.json:
        summary = {"classes": data.classes, "splits": splits, "skipped": len(skipped), "skipped_files": skipped}
        print(json.dumps(summary | {"pack": str(data.path)}))
    else:
        counts = ", ".join(f"{count:,} {name}" for name, count in splits.items())
        print(printable(f"{len(data.classes):,} classes; {counts} images; {len(skipped)} skipped.\nPack: {data.path}"))
