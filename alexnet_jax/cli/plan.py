"""alexnet plan."""

import argparse
import json
import math
from dataclasses import fields
from typing import Any

import alexnet_jax
from alexnet_jax.cli.options import positive, with_config
from alexnet_jax.config import flag
from alexnet_jax.errors import UserError
from alexnet_jax.model.module import IMAGENET_CLASSES
from alexnet_jax.parallel.cost import HARDWARE, Hardware
from alexnet_jax.runs.settle import IMAGENET_IMAGES


def plan(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--devices", type=positive, required=True, metavar="N")
    parser.add_argument("--classes", type=positive, default=IMAGENET_CLASSES)
    parser.add_argument("--images", type=positive, default=IMAGENET_IMAGES, help="for training; default: ImageNet's")
    parser.add_argument("--hardware", choices=HARDWARE, help="default: h100-nvlink, or with --measure what is here")
    for figure in fields(Hardware):
        kind = positive if figure.type is int else float
        parser.add_argument(flag(figure.name), type=kind, metavar="X", help=figure.metadata["help"])
    parser.add_argument("--measure", action="store_true", help="time each plan here (simulated devices on a CPU)")
    parser.add_argument("--json", action="store_true")
    options, config = with_config(parser, arguments)
    figures = {f.name: value for f in fields(Hardware) if (value := getattr(options, f.name)) is not None}
    for name, value in figures.items():
        if not 0 < value < math.inf:
            raise UserError(f"{flag(name)} is {value}, but must be more than 0.")

    settings = {name: getattr(options, name) for name in ("hardware", "classes", "images", "measure")}
    rows = alexnet_jax.plan(config, options.devices, **settings, **figures)
    if options.json:
        print(json.dumps(rows))
        return
    chosen = next((row for row in rows if row["pinned"]), rows[0])
    print(f"Batch {chosen['batch_size']}, {chosen['precision']}, on {options.devices} × {chosen['hardware']}.")
    print("Best first, as predicted.\n")
    _print_table(rows)
    _print_input(chosen, options.images)


def _print_input(row: dict[str, Any], images: int) -> None:
    fits = "fit, so input sets no limit" if row["input_place"] == "device" else "do not fit, so they are streamed"
    rates, cores = row["streamed_images_per_second"], row["input_cores"]
    print(
        f"\n{images:,} images would take {row['resident_bytes_per_device'] / 1e9:,.1f} GB of each device. They {fits}."
    )
    print(f"Streaming allows {rates['jpeg']:,.0f} images/s from a JPEG pack, and {rates['raw']:,.0f} from a raw one.")
    print(f"To keep up with {row['layout']} it would need {cores['jpeg']} cores, or {cores['raw']}.")


def _print_table(rows: list[dict[str, Any]]) -> None:
    width = max(12, *(len(row["layout"]) + 1 for row in rows))
    print(f"{'layout':<{width}}data × model   MB sent   GB memory   ms a step    images/s")
    for row in rows:
        print(
            f"{row['layout']:<{width}}{row['data']:>4} × {row['model']:<5}{row['bytes_sent_per_device'] / 1e6:>10.1f}"
            f"{row['memory_per_device'] / 1e9:>12.2f}{row['predicted_seconds'] * 1e3:>12.2f}"
            f"{row['predicted_images_per_second']:>12,.0f}{'   pinned by the config' * row['pinned']}"
        )
    if "measured_seconds" in rows[0]:
        longest = max(max(row["predicted_seconds"], row["measured_seconds"]) for row in rows)
        print()
        for row in rows:
            title = f"{row['layout']} {row['data']}×{row['model']}"
            for kind, block in (("predicted", "░"), ("measured", "█")):
                seconds = row[f"{kind}_seconds"]
                print(f"{title:<17}{kind:<10}{seconds * 1e3:>9.1f} ms {block * math.ceil(40 * seconds / longest)}")
                title = ""
