"""What a run says when it starts and when it ends."""

import shlex
import sys
from pathlib import Path
from shutil import which
from typing import Any

import jax

from alexnet_jax.console import note
from alexnet_jax.inference.intervals import CROSS_VALIDATION, scores_by_source
from alexnet_jax.inference.results import CHOSEN, read_results
from alexnet_jax.inference.scores import Scores
from alexnet_jax.model.layers import Custom, Pool
from alexnet_jax.store.folder import REPORT
from alexnet_jax.training.folds import FOLDS
from alexnet_jax.training.job import Job


def describe_run(job: Job) -> None:
    network, layout, config = job.record.network, job.plan.layout, job.config
    if job.data:
        note(
            *job.data.summary(),
            *["No images are held out, so evaluation is skipped."] * (len(job.data.splits) == 1),
            "",
        )
    width = max(12, *(len(node.name) + 1 for node in network.nodes if node.parameters))
    note(f"{'layer':<{width}}{'output':>12}{'parameters':>13}  split over")
    for node in network.nodes:
        if node.parameters or isinstance(node.layer, Pool):
            specs = [] if isinstance(node.layer, Custom) else [layout.spec(node, name) for name in node.parameters]
            split = "model" if layout.model > 1 and any("model" in spec for spec in specs) else ""
            note(f"{node.name:<{width}}{'×'.join(map(str, node.output)):>12}{node.size:>13,}  {split}".rstrip())
    note(f"{'total':<{width + 12}}{sum(node.size for node in network.nodes):>13,}", "")
    if job.source:
        note(f"Starting from the layers, weights and preprocessing of {config.init}.")
    note(
        f"Mesh: {job.sharded.mesh.size} {jax.default_backend()} device(s) in {jax.process_count()} process(es), "
        f"data {layout.data} × model {layout.model}, layout {job.plan.name}; "
        f"each sends {job.plan.cost.bytes_sent_per_device / 1e6:.1f} MB a step."
    )
    if layout.model == 1 and job.plan.name != "replicated":
        note("With a model axis of 1, that layout splits nothing. --fake-devices simulates more devices.")
    note(f"Run: {length(job)}, at a batch of {job.batch} in {job.precision}, into {job.folder}")


def length(job: Job) -> str:
    epochs = round(job.steps * job.batch / job.record.examples, 1)
    return f"{job.steps:,} steps ({epochs:,g} epochs)"


def describe_results(job: Job, own_splits: bool) -> None:
    """`own_splits`: whether the held-out images are in the run's --data."""
    results = read_results(job.folder)
    scores = {name: Scores(**fields) for name, fields in results.get("scores", {}).items()}
    if job.config.init and results.get("mean_over_classes"):
        note("", *_by_class(results, later_stages=len(job.config.stages) > 1))
    if results.get("chosen_on"):
        note(f"The last step did worse on validation, so the run keeps the model of step {results['step']:,}.")
    for name, value in scores.items():
        chosen = f"; {CHOSEN}" if name.partition(",")[0] == results["chosen_on"] else ""
        note(f"Model of step {results['step']:,}: {name} {value}{chosen}")
    folder = shlex.quote(str(job.folder))
    commands = [f"predict {folder} photo.jpg", f"export {folder} model.onnx"]
    if job.config.data and scores and own_splits:
        commands.insert(0, f"eval {folder} --data {shlex.quote(job.config.data)}")
    if not job.config.init:
        commands.append("train --config finetune --data your-photos/")
    if job.record.network.custom_nodes:  # the command does not have their code
        note("", f"The report is {job.folder / REPORT}.")
    else:
        note("", f"The report is {job.folder / REPORT}. Next:", *(f"  {_program()} {command}" for command in commands))


def _by_class(results: dict[str, Any], later_stages: bool) -> list[str]:
    """The mean over classes, what it rests on, and each class's part in it."""
    overall = results["mean_over_classes"]
    scores = scores_by_source(results)[overall.source]
    among = f"{len(scores.per_class):,} of {scores.classes:,} classes" if scores.not_scored else "classes"
    basis = f"on {scores.count:,} {overall.source} images"
    if overall.source == CROSS_VALIDATION:
        stage = " of the first stage" * later_stages
        basis = f"by {FOLDS}-fold cross-validation{stage} on {scores.count:,} different training images"
    return [f"Mean over {among}: {overall.mean:.1%} ({overall.interval}), {basis}.", *scores.by_class()[:-1]]


def _program() -> str:
    """`alexnet`, with its path if its environment is not active."""
    program = Path(sys.executable).with_name("alexnet")
    if which("alexnet") == str(program) or not program.exists():
        return "alexnet"
    return shlex.quote(str(program.relative_to(Path.cwd()) if program.is_relative_to(Path.cwd()) else program))
