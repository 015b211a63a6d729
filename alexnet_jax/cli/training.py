"""alexnet train and study."""

import argparse

import alexnet_jax
from alexnet_jax.cli.options import positive, with_config
from alexnet_jax.console import output
from alexnet_jax.training.studies import STUDIES


def train(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    config = with_config(parser, arguments, joins_cluster=True)[1]
    alexnet_jax.train(config)


def study(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("study", metavar="NAME|FILE", help=f"a Python file, or one of: {', '.join(STUDIES)}")
    parser.add_argument("--seeds", type=positive, default=3)
    options, config = with_config(parser, arguments, default="ablation", joins_cluster=True)
    output(*alexnet_jax.run_study(options.study, config, options.seeds).splitlines())
