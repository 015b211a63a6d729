"""alexnet export."""

import argparse
from pathlib import Path

from alexnet_jax.cli.options import MODEL
from alexnet_jax.console import output


def export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("out", type=Path, metavar="OUT", help="NAME.py (a PyTorch module), .onnx or .safetensors")
    parser.add_argument(
        "--precision", choices=("float32", "float16", "int8"), default="float32", help="of an ONNX file's weights"
    )
    parser.add_argument("--classes", type=Path, metavar="FILE", help="the classes' names, one a line, in order")
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    options = parser.parse_args(arguments)

    from alexnet_jax.store import models

    files, opens_in = models.export(**vars(options))
    output(f"Wrote {' and '.join(map(str, files))}", opens_in)
