"""alexnet export."""

import argparse
from pathlib import Path

from alexnet_jax.cli.options import MODEL
from alexnet_jax.console import printable
from alexnet_jax.errors import UserError


def export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("out", type=Path, metavar="OUT.safetensors|OUT.onnx")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    options = parser.parse_args(arguments)
    if options.out.exists() and not options.force:
        raise UserError(f"{options.out} exists. Choose another name, or replace it with --force.")

    from alexnet_jax.store.models import whole_model
    from alexnet_jax.weights.files import write_weights

    write_weights(whole_model(options.model), options.out)
    print(printable(f"Wrote {options.out}"))
