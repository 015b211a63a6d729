"""What a run says when it starts and when it ends."""

import shlex
import sys
from pathlib import Path
from shutil import which

import jax

from alexnet_jax.console import note
from alexnet_jax.inference.results import read_results
from alexnet_jax.inference.scores import Scores
from alexnet_jax.model.layers import Pool
from alexnet_jax.store.folder import REPORT
from alexnet_jax.training.job import Job


def describe(job: Job) -> None:
    network, layout, config = job.record.network, job.plan.layout, job.config
    note(f"{'layer':<12}{'output':>12}{'parameters':>13}  split over")
    for node in network.nodes:
        if node.parameters or isinstance(node.layer, Pool):
            split = (
                "model" if layout.model > 1 and any("model" in layout.spec(node, n) for n in node.parameters) else ""
            )
            note(f"{node.name:<12}{'×'.join(map(str, node.output)):>12}{node.size:>13,}  {split}".rstrip())
    note(f"{'total':<24}{sum(node.size for node in network.nodes):>13,}\n")
    if job.source:
        note(f"Starting from the layers, weights and preprocessing of {config.init}.")
    if job.data:
        counts = ", ".join(f"{len(split):,} {name}" for name, split in job.data.splits.items())
        note(f"Data: {network.classes:,} classes; {counts} images.")
        if len(job.data.splits) == 1:
            note("No images are held out, so evaluation is skipped.")
    note(
        f"Mesh: {job.model.mesh.size} {jax.default_backend()} device(s) in {jax.process_count()} process(es), "
        f"data {layout.data} × model {layout.model}, layout {job.plan.name}; "
        f"each sends {job.plan.cost.bytes_sent_per_device / 1e6:.1f} MB a step."
    )
    note(f"Run: {job.steps:,} steps of {job.batch} images in {job.precision}, into {job.folder}")


def describe_results(job: Job) -> None:
    results = read_results(job.folder)
    scores = {name: Scores(**fields) for name, fields in results.get("scores", {}).items()}
    if scores and job.config.init:
        name, last = list(scores.items())[-1]
        note(f"\nAccuracy of each class ({name}):\n{last.by_class()}")
    for name, value in scores.items():
        note(f"Model of step {results['step']:,}: {name} {value}")
    folder = shlex.quote(str(job.folder))
    commands = [f"predict {folder} photo.jpg", f"export {folder} model.onnx"]
    if job.data and scores:
        # Where the run held images out itself, only its pack tells them from those that it trained on.
        data = job.data.path if job.data.splitting["held_out"] else job.config.data
        commands.insert(0, f"eval {folder} --data {shlex.quote(str(data))}")
    if not job.config.init:
        commands.append("train --config finetune --data your-photos/")
    note(f"\nThe report is {job.folder / REPORT}. Next:")
    for command in commands:
        note(f"  {_program()} {command}")


def _program() -> str:
    """`alexnet`, with its path if its environment is not active."""
    program = Path(sys.executable).with_name("alexnet")
    if which("alexnet") == str(program) or not program.exists():
        return "alexnet"
    return shlex.quote(str(program.relative_to(Path.cwd()) if program.is_relative_to(Path.cwd()) else program))
