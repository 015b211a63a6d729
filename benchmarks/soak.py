"""Stop a run at random moments and in every way, and check that it still ends as an unbroken one does, bit for bit.

python benchmarks/soak.py [STOPS]

Each start draws a signal, a live or a dead pipe, one process of two devices or two of one, and streamed or
resident images. No process and no shared memory may be left, and only SIGKILL may lose a step.
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from alexnet_jax.store.folder import checkpoint_steps
from tests import smooth
from tests.tiny import assert_same_run, finish, rows, run_command, start, write_colours

SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP
MESHES = {"one process": ("--fake-devices", 2), "two processes": ("--processes", 2)}
PLACES = {"resident": ("--input.place", "device"), "streamed": ("--input.place", "host", "--workers", 2)}
STEPS_A_STOP = 40  # more than a start gets through, on average


def stop_once(data: Path, run: Path, flags: tuple, rng: random.Random, while_packing: bool) -> list[str]:
    """What was drawn, and what the run was doing."""
    number, mesh, place = rng.choice(SIGNALS), rng.choice(list(MESHES)), rng.choice(list(PLACES))
    dead_pipe, shared_before = rng.random() < 0.5, set(Path("/dev/shm").iterdir())
    process = start(data, run, *flags, *MESHES[mesh], *PLACES[place])
    for line in process.stderr:
        if line.startswith("step") or (while_packing and line.startswith("Packing")):
            break
    time.sleep(rng.uniform(0, 0.1 if while_packing else 0.3))
    family = psutil.Process(process.pid).children(recursive=True)
    if dead_pipe:
        process.stderr.close()
    saving = any(not path.name.isdecimal() for path in run.glob("checkpoints/*"))
    # SIGKILL goes to the launcher alone, which is harder on the others. A terminal or Slurm signals all.
    (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
    process.wait(60) if dead_pipe else finish(process, 60)

    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number), (process.returncode, number, mesh)
    left = [each for each in psutil.wait_procs(family, timeout=10)[1] if each.status() != psutil.STATUS_ZOMBIE]
    assert not left and set(Path("/dev/shm").iterdir()) <= shared_before, left
    if number != signal.SIGKILL and not while_packing:
        assert checkpoint_steps(run)[0] == rows(run)[-1]["step"], "a step was lost"
    during = "packing" if while_packing else "a save" if saving else "a step"
    return [number.name, mesh, place, f"during {during}", *["dead pipe"] * dead_pipe]


def main(stops: int) -> None:
    rng, seen = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        data, whole, broken = (Path(scratch, name) for name in ("data", "whole", "broken"))
        write_colours(data, 2000)
        flags = "--steps", STEPS_A_STOP * stops, "--checkpoint-every", 10, "--eval-every", 50, "--mesh.layout", "row"
        flags += "--config", smooth.__file__
        run_command(data, whole, *flags, *MESHES["one process"], "--pack-dir", Path(scratch, "packs"), seconds=900)
        flags += "--pack-dir", Path(scratch, "broken packs")
        for stop in range(stops):
            packed = any(Path(scratch).glob("broken packs/*/pack.json"))
            seen.update(drawn := stop_once(data, broken, flags, rng, while_packing=stop < stops // 10 and not packed))
            print(stop + 1, *drawn, sep=", ", flush=True)
        run_command(data, broken, *flags, *MESHES["one process"], seconds=900)
        assert_same_run(broken, whole)
    print(f"Identical weights and metrics after {stops} stops: {dict(sorted(seen.items()))}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
