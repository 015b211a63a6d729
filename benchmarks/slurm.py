"""launch/slurm.sbatch on a real Slurm of two nodes, training a tiny network on CPUs. Prints a table of the cases.

    apt-get install slurmctld slurmd slurm-client iproute2
    python benchmarks/slurm.py [CASE...]

It needs root, to make the nodes' namespaces. It leaves nothing running or mounted.
"""

import argparse
import json
import os
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from two_nodes import NODES, enter_namespaces, shell, start_slurm, wait_until

ROOT = Path(__file__).resolve().parents[1]
TINY = """--config quickstart --data synthetic --model.filters 4 4 4 4 12 --model.units 12 --model.image-size 8
    --mesh.layout replicated --mesh.cpu-devices 1 --batch-size 12 --learning-rate 0.001 --log-every 1
    --steps 1000000 --checkpoint-every 1000000"""  # so that only a stop saves


class Job:
    """One submission of the batch script."""

    def __init__(self, folder: Path, options: str = "", flags: str = "") -> None:
        self.folder, self.run = folder, Path(tempfile.mkdtemp(dir=folder)) / "run"
        self.log = self.run.with_name("log")
        script = shlex.quote(str(ROOT / "launch" / "slurm.sbatch"))
        flags = " ".join([*TINY.split(), flags, f"--out {self.run}"])
        self.id = shell(f"sbatch --parsable --output {self.log} {options} {script} {flags}")

    def __getitem__(self, field: str) -> str:
        return re.findall(rf"\b{field}=(\S*)", shell(f"scontrol show job {self.id}"))[0]

    def steps(self) -> list[int]:
        """Every step that was logged."""
        metrics = self.run / "metrics.jsonl"
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        return [row["step"] for row in map(json.loads, lines) if "loss" in row]

    def train_past(self, step: int = 0) -> None:
        def has() -> bool:
            assert self["JobState"] in ("PENDING", "RUNNING", "COMPLETING"), self.log.read_text()[-3000:]
            return max(self.steps(), default=0) > step + 5

        wait_until(has, f"a step after {step}")

    def reach(self, state: str) -> None:
        wait_until(self.log.exists, "the job to start")
        wait_until(lambda: self["JobState"] not in ("RUNNING", "COMPLETING"), "the job to leave its nodes")
        assert self["JobState"] == state, f"{self['JobState']}, not {state}:\n{self.log.read_text()[-3000:]}"

    def saved(self) -> int:
        """The checkpoint's step, which must be the last that was taken."""
        saved = max((int(path.name) for path in self.run.glob("checkpoints/*") if path.name.isdecimal()), default=0)
        assert saved == self.steps()[-1], f"Saved {saved} of {self.steps()[-1]} steps:\n{self.log.read_text()[-3000:]}"
        return saved

    def resumes(self) -> None:
        self.reach("PENDING")
        step = self.saved()
        self.train_past(step)
        steps = self.steps()
        assert self["Restarts"] == "1" and steps == list(range(1, len(steps) + 1))
        assert self.log.read_text().count("step 1/") == 1, "It began again."


def time_limit(folder: Path) -> str:
    """The time limit's warning"""
    job = Job(folder)
    job.train_past()
    shell(f"scontrol update job {job.id} TimeLimit=3")  # which makes the warning due
    wait_until(lambda: job["Restarts"] == "1", "the requeue")
    shell(f"scontrol update job {job.id} TimeLimit=60")
    job.resumes()
    programs = [sorted(path.name for path in folder.glob(f"cache-{node}/programs/*")) for node in NODES]
    assert programs[0] == programs[1], f"The nodes would find different programs: {programs}"
    return "Saved, requeued and resumed; neither node's own cache held a program that the other lacked"


def preempted(folder: Path, partition: str) -> str:
    job = Job(folder, f"--partition {partition}")
    job.train_past()
    shell("sbatch --partition urgent --nodes 2 --exclusive --output /dev/null --wrap true")
    job.resumes()
    return "Saved, requeued and resumed"


def grace(folder: Path) -> str:
    """Preemption with `GraceTime`"""
    return preempted(folder, "grace")


def no_grace(folder: Path) -> str:
    """Preemption without it"""
    return preempted(folder, "plain")


def scancel(folder: Path) -> str:
    """`scancel`"""
    job = Job(folder)
    job.train_past()
    shell(f"scancel {job.id}")
    job.reach("CANCELLED")
    job.saved()
    assert job["Restarts"] == "0"
    return "Saved, and not requeued"


def killed(folder: Path) -> str:
    """SIGKILL for one task"""
    job = Job(folder)
    job.train_past()
    tasks = shell(f"ip netns exec node2 unshare --uts bash -c 'hostname node2; scontrol listpids {job.id}.0'")
    os.kill(next(int(row.split()[0]) for row in tasks.splitlines()[1:] if row.split()[-1] == "1"), signal.SIGKILL)
    start = time.monotonic()
    job.reach("FAILED")
    seconds = time.monotonic() - start
    assert seconds < 60, seconds
    return f"The job failed {seconds:.0f} s later, and was not requeued"


def uneven(folder: Path) -> str:
    """Unequal numbers of tasks on the nodes"""
    claim = "import os, alexnet_jax.gpus as g; print(os.uname().nodename, g.slurm_gpus())"
    nodes = "--nodes 2 --ntasks 6 --cpus-per-task 8 --gpus-per-node 4"
    claims = sorted(shell(f"srun {nodes} {shlex.join([sys.executable, '-c', claim])}").splitlines())
    assert claims == [*(f"node1 [{gpu}]" for gpu in range(4)), "node2 [0, 1]", "node2 [2, 3]"], claims
    job = Job(folder, "--ntasks 3 --ntasks-per-node 2 --cpus-per-task 16", "--mesh.devices 3 --stop-at 10")
    job.reach("COMPLETED")
    assert job.saved() == 10
    return "4 + 2 tasks claimed each GPU once; 2 + 1 tasks trained"


def processes(folder: Path) -> str:
    """`--processes 2` in the job"""
    job = Job(folder, flags="--processes 2")
    job.reach("FAILED")
    assert "--processes cannot" in job.log.read_text() and not job.run.exists()
    return "Refused"


CASES: dict[str, Callable[[Path], str]] = {
    case.__name__: case for case in (time_limit, grace, no_grace, scancel, killed, uneven, processes)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    names = parser.parse_args().cases or list(CASES)
    if os.geteuid() or set(names) - set(CASES):
        parser.error("run it as root, and name only cases that --help lists")
    enter_namespaces()
    os.environ.setdefault("PYTHON", sys.executable)
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as scratch:
        start_slurm(folder := Path(scratch))
        print(f"{shell('sinfo --version')}\n\n| Case | Result |\n|---|---|")
        for name in names:
            print(f"| {CASES[name].__doc__} | {CASES[name](folder)} |", flush=True)
            shell("scancel --me")
            wait_until(lambda: not shell("squeue --noheader"), "an empty queue")


if __name__ == "__main__":
    main()
