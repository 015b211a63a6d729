"""The `alexnet` command. It imports a command's code only once it knows which is wanted."""

import argparse
import gc
import os
import pkgutil
import signal
import sys
import threading
import traceback
from typing import NoReturn

from alexnet_jax.allocator import restart_tuned
from alexnet_jax.errors import UserError

COMMANDS = {
    "train": ("training:train", "train a config, or resume its run"),
    "eval": ("inference:evaluate", "score a model, or an ensemble, on labelled images"),
    "predict": ("inference:predict", "name what pictures show"),
    "prepare": ("data:prepare", "pack a data set ahead of training"),
    "check": ("inference:check", "find copies, tiny classes and likely wrong labels in a data set"),
    "cache": ("data:cache", "list what the cache holds and who needs it, or clean it"),
    "plan": ("plan:plan", "rank the layouts and mesh shapes for some devices"),
    "export": ("export:export", "write a model for PyTorch or ONNX, or as .safetensors"),
    "report": ("inference:report", "write a run's report.html"),
    "study": ("training:study", "run one of the paper's comparisons over several seeds"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(arguments: list[str] | None = None) -> int:
    """The process's entry point, and its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] in (["train"], ["eval"], ["plan"], ["study"], ["predict"], ["check"]):
        restart_tuned()
    if arguments[:1] == ["predict"]:  # importing JAX would set off full collections, which find nothing
        gc.set_threshold(*gc.get_threshold()[:2], 100)
    try:
        status = run(arguments)
    except Exception:
        traceback.print_exc()
        status = 1
    if status and (cluster := sys.modules.get("alexnet_jax.parallel.cluster")):
        cluster.leave_soon(status)
    if status and any(thread.name.startswith("compiler") for thread in threading.enumerate()):
        os._exit(status)  # a normal exit would wait for it
    gc.freeze()  # or Python would search all of JAX's objects for garbage on its way out
    return status


def run(arguments: list[str]) -> int:
    parser = Parser(prog="alexnet", description="Train AlexNet in JAX, and use what you trained.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    try:
        name = parser.parse_args(arguments[:1] or ["--help"]).command
        home, summary = COMMANDS[name]
        command = pkgutil.resolve_name(f"alexnet_jax.cli.{home}")
        command(Parser(prog=f"alexnet {name}", description=summary, allow_abbrev=False), arguments[1:])
    except BrokenPipeError:  # whoever read the output has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        from alexnet_jax.console import note

        note(f"error: {error}")
        return 1
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "number", signal.SIGINT)
    return 0
