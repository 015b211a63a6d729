"""Running a study's arms over seeds."""

import itertools
import runpy
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax

from alexnet_jax import allocator
from alexnet_jax.config import Config, changed, load_config, own_objects
from alexnet_jax.console import console, note
from alexnet_jax.errors import Diverged, UserError, users_code
from alexnet_jax.files import atomic
from alexnet_jax.model.module import AlexNet
from alexnet_jax.parallel import cluster
from alexnet_jax.report.study import plot_study
from alexnet_jax.report.verdicts import HEADING, figures, read_arm, scale, verdicts
from alexnet_jax.runs.measure import step_seconds
from alexnet_jax.runs.processes import run_processes
from alexnet_jax.runs.settle import run_folder, settle
from alexnet_jax.runs.train import train
from alexnet_jax.store.folder import checked_path, checkpoint_steps, is_finished
from alexnet_jax.training.signals import handling_stops, stop_now
from alexnet_jax.training.studies import STUDIES, Changes, Study

SEEDS, QUICK_STEPS = 3, 10
SMOKE_TEST = f"A smoke test of {QUICK_STEPS} steps. Its figures say nothing about the claim, so there is no verdict."


def load_study(name: str) -> Study:
    """A built-in study, or the one that a Python file calls `study`."""
    with users_code(name, "A study is a Python file that sets `study = Study(...)`."):
        study = runpy.run_path(name)["study"] if Path(name).is_file() else STUDIES.get(name)
    if not isinstance(study, Study):
        raise UserError(f"No study {name}. Give a file that sets `study = Study(...)`, or: {', '.join(STUDIES)}.")
    if not (study.arms and study.rates):
        raise UserError(f"{name} has nothing to train. Give it at least one arm, and one rate.")
    for pair in study.comparisons:
        if len(pair) != 2 or not all(arm in study.arms for arm in pair):
            raise UserError(f"{name} compares {pair!r}. Give a pair of its arms: {', '.join(map(repr, study.arms))}.")
    return study


def run_study(
    name: str | Path, base: Config | str = "ablation", seeds: int | None = None, *, quick: bool = False, **changes: Any
) -> str:
    """Say how long a study should take, train what it lacks, and write its tables and its plot.

    Args:
      name: of a built-in study, or a Python file that sets `study = Study(...)`.
      base: the config that the arms change, or its name or file. Its `out` is the folder for studies, in which those
        that have an arm in common share its runs.
      seeds: runs of each arm. None: three, or one if `quick`.
      quick: only a smoke test of a few steps, in the folder `quick` within `out`, with no verdict.
      **changes: to the base, as `train` takes them.

    Returns:
      The tables, as Markdown.
    """
    cluster.join_slurm()  # before a user's file can start JAX
    study, base = load_study(str(name)), changed(base if isinstance(base, Config) else load_config(base), changes)
    if (seeds := (1 if quick else SEEDS) if seeds is None else seeds) < 1:
        raise UserError(f"--seeds is {seeds}, but must be at least 1.")
    folder = checked_path(base.out or "runs/studies") / ("quick" if quick else "")
    page, plot = (folder / f"{Path(name).stem}.{kind}" for kind in ("md", "png"))
    if (taken := [path for path in (page, plot) if path.exists()]) and not _is_ours(page):
        raise UserError(f"{taken[0]} was not written by a study, and this one would replace it. Choose another --out.")
    runs = {
        (arm, rate): _runs(base, arm, study.arms[arm], rate, seeds, folder, quick)
        for arm, rate in itertools.product(study.arms, study.rates)
    }

    estimate = partial(_estimate, list(runs.values()))
    if base.processes > 1:
        run_processes(estimate, base)
    else:
        estimate(base)
    for index in range(seeds):
        for (arm, rate), configs in runs.items():
            note("", f"{study.title}: {_label(study, arm, rate)}, seed {configs[index].seed}")
            _train(configs[index])

    text = _write(study, {key: list(map(run_folder, configs)) for key, configs in runs.items()}, page, plot, quick)
    note("", f"Wrote {page} and {plot}")
    return text


def _runs(base: Config, arm: str, changes: Changes, rate: float, seeds: int, folder: Path, quick: bool) -> list[Config]:
    """An arm's config for each seed, at a multiple of its learning rate. Their folders are named by the changes."""
    if rate != 1:
        changes = changes | {"learning_rate": rate * changed(base, changes).learning_rate}
    config = changed(changed(base, changes), {"steps": QUICK_STEPS} if quick else {})
    if config.stop_at:
        raise UserError("A study compares finished runs. Leave out --stop-at, and pause it with Ctrl-C.")
    own = own_objects(config)  # their repr may hold a memory address, so the arm's name stands for them
    folder /= _spelled({key: arm if key in own else value for key, value in changes.items()})
    return [replace(config, seed=n, out=str(folder / f"seed-{n}")) for n in range(config.seed, config.seed + seeds)]


def _spelled(changes: Changes) -> str:
    """The changes as a folder's name, which may have at most 255 bytes."""
    words = quote(",".join(f"{key}={changes[key]}" for key in sorted(changes)).replace(" ", ""), "=,") or "base"
    return words if len(words) <= 255 else f"{words[:240]}-{zlib.crc32(words.encode()):08x}"


def _is_ours(page: Path) -> bool:
    return page.is_file() and HEADING.encode() in page.read_bytes()


def _label(study: Study, arm: str, rate: float) -> str:
    return arm if tuple(study.rates) == (1,) else f"{arm}, rate × {rate:g}"


def _estimate(arms: list[list[Config]], base: Config) -> None:
    """Says how long the steps that are left should take. One arm is timed, and the planner scales that to the others.

    Every arm is settled for it, so one that is unsound is refused before any trains.
    """
    with allocator.tuned(), handling_stops(stop_now):
        devices = cluster.start(base.fake_devices, base.mesh.cpu_devices)
        console.quiet |= jax.process_index() > 0
        left = []  # for each unfinished run, its arm's job and the steps that it lacks
        for configs in arms:
            model = AlexNet.from_config(configs[0].model).config  # as `train` records it
            job = settle(replace(configs[0], model=model), devices)
            unfinished = [folder for folder in map(run_folder, configs) if not is_finished(folder)]
            left += [(job, job.steps - max(checkpoint_steps(folder), default=0)) for folder in unfinished]
        if not left:
            return
        note("Timing a few steps.")
        timed = replace(left[0][0], data=None)  # so that no stage expects cached features
        pace = step_seconds(timed) / timed.plan.cost.predicted_seconds
    seconds = pace * sum(steps * job.plan.cost.predicted_seconds for job, steps in left)
    note(
        f"An estimate: about {_duration(seconds)} on {len(devices)} {jax.default_backend()} device(s), for the "
        f"{sum(steps for _, steps in left):,} steps left in {len(left)} run(s). Compiling and scoring add to that.",
        "Ctrl-C pauses, and the same command resumes.",
    )


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, length = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
    return f"{max(2, seconds / length):,.0f} {unit}"


def _train(config: Config) -> None:
    """A run that diverges is a result, so the study goes on."""
    try:
        train(config)
    except Diverged:
        note("The run has diverged. The table will say so.")


def _write(study: Study, runs: dict[tuple[str, float], list[Path]], page: Path, plot: Path, quick: bool) -> str:
    """The page and the plot, from the run folders of each arm at each rate. Returns the page's text."""
    results = {key: read_arm(folders) for key, folders in runs.items()}
    best = {
        arm: min(((arm, rate) for rate in study.rates), key=lambda key: results[key].slowness) for arm in study.arms
    }
    labels = {arm: _label(study, *key) for arm, key in best.items()}
    arms, (first, *others) = {_label(study, *key): arm for key, arm in results.items()}, study.arms
    comparisons = [(labels[a], labels[b]) for a, b in study.comparisons or [(arm, first) for arm in others]]

    caption, folders = SMOKE_TEST if quick else f"The claim: {study.claim}", runs[best[first]]
    lines = [f"{study.title}. {caption}", "", f"{len(folders)} seed(s). The first arm has {scale(folders[0])}.", ""]
    text = "\n".join(lines + figures(arms) + (["", *verdicts(arms, comparisons)] if comparisons and not quick else []))
    with atomic(page) as scratch:
        scratch.write_text(text + "\n", "utf-8")
    plot_study(plot, study.title, caption, {labels[arm]: runs[key] for arm, key in best.items()})
    return text
