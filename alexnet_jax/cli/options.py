"""A config from the command line: --config, and a flag for each of its fields."""

import argparse
import io
import re
from contextlib import redirect_stderr
from functools import partial
from operator import attrgetter
from typing import Any

from alexnet_jax.config import CONFIGS, Config, changed, flag, flatten, load_config, override, own_objects, validate
from alexnet_jax.errors import UserError

HELP = ("-h", "--help")
MODEL = "a run folder, a .pth or .safetensors file, or torchvision"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def with_config(
    parser: argparse.ArgumentParser, arguments: list[str], default: str | None = None, joins_cluster: bool = False
) -> tuple[argparse.Namespace, Config]:
    """The command's own options, and the config with every other flag applied to it."""
    names = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.py")))
    parser.add_argument("--config", metavar="FILE|NAME", default=default, help=f"a Python file, or one of: {names}")
    if set(HELP) & set(arguments):
        parser.print_help()
        named = arguments[arguments.index("--config") + 1 :][:1] if "--config" in arguments else []
        apply_flags(load_config(named[0]) if named and named[0] not in HELP else Config(), ["--help"], parser.prog)
    for name, value in flatten(Config()).items():  # or argparse would take their values for positional arguments
        if not isinstance(value, bool | tuple) and name not in ("model.filters", "model.kernels", "loss", "transform"):
            parser.add_argument(flag(name), dest="known", action="append", type=partial(_spelled, name), default=[])
    options, flags = parser.parse_known_args(arguments)
    flags += options.known
    if options.config is None:
        raise UserError(f"Say what to run with --config: a Python file, or one of {names}.")
    if joins_cluster:  # before the config file can start JAX
        from alexnet_jax.parallel.cluster import join_slurm

        join_slurm()
    return options, apply_flags(load_config(options.config), flags, parser.prog)


def _spelled(name: str, value: str) -> str:
    return f"{flag(name)}={value}"


def apply_flags(config: Config, flags: list[str], program: str) -> Config:
    """A flag may replace an object of the user's in the config, but cannot reach inside one."""
    own, defaults = own_objects(config := validate(config)), Config()
    named = {word.partition("=")[0].removeprefix("--").replace("-", "_") for word in flags if word.startswith("--")}
    for name in named:
        if (part := name.rpartition(".")[0]) in own:
            raise UserError(f"{flag(name)} would have no effect, since the config has its own {part}. Change it there.")
    # tyro knows only the built-in values, so it is shown the defaults in their place.
    stand_ins = {name: None if name.startswith("stages.") else attrgetter(name)(defaults) for name in own}
    shown = override(config, stand_ins)
    before, after = flatten(shown), flatten(_parse_flags(shown, flags, program))
    return changed(config, {name: value for name, value in after.items() if name in named or value != before[name]})


def _parse_flags(config: Config, flags: list[str], program: str) -> Config:
    import tyro

    boxed = io.StringIO()
    markers: Any = (tyro.conf.AvoidSubcommands,)
    try:
        with redirect_stderr(boxed):
            return tyro.cli(Config, default=config, args=flags, prog=program, config=markers)
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro draws a box with a title and sections. The first says what is wrong; the next may say what was meant.
    lines = re.sub(r"\x1b\[[\d;]*m", "", boxed.getvalue()).strip().splitlines()[1:]
    text = " ".join(line.strip("│| ") for line in lines)
    cause = next(filter(str.strip, re.split(r"[-─]{9,}|Got errors|Perhaps|For full help", text))).strip(" .")
    meant = re.search(r"Perhaps you meant:\s+(--[\w.-]+)", text)
    raise UserError(f"{cause}. " + (f"Did you mean {meant[1]}?" if meant else f"See {program} --help."))
