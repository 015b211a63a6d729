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
    parser.add_argument("--seeds", type=positive, help="runs of each arm; default: 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="a smoke test of a few steps, with no verdict")
    options, config = with_config(parser, arguments, default="ablation", joins_cluster=True)
    output(*alexnet_jax.run_study(options.study, config, options.seeds, quick=options.quick).splitlines())
