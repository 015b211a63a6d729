"""alexnet train and study."""

import argparse

import alexnet_jax
from alexnet_jax.cli.options import positive, with_config
from alexnet_jax.console import printable


def train(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    config = with_config(parser, arguments)[1]
    alexnet_jax.train(config)


def study(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    from alexnet_jax.training import studies

    parser.add_argument("study", metavar="NAME|FILE", help=f"a Python file, or one of: {', '.join(studies.STUDIES)}")
    parser.add_argument("--seeds", type=positive, default=3)
    options, config = with_config(parser, arguments, default="ablation")
    print(printable(studies.run_study(options.study, config, options.seeds)))
