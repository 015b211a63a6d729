"""Starting our commands and the peers' scripts, and timing them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PEERS = CHECKOUT / "benchmarks" / "peers"
ENVIRONMENT = dict(os.environ, PYTHONDONTWRITEBYTECODE="")  # nobody should be timed compiling Python
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000", "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_bytes: int


def run(command: list[object], environment: dict[str, str] = ENVIRONMENT) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{' '.join(words)[:200]} failed:\n{errors.read()[-2000:]}")
        return Finished(output.read(), seconds, usage.ru_maxrss * 1024)


def python(*arguments: object, checkout: Path = CHECKOUT) -> Finished:
    """A new process that imports this checkout's package, and inherits no settings for the allocator."""
    plain = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    return run([sys.executable, "-P", *arguments], plain | {"PYTHONPATH": str(checkout)})


def alexnet(*arguments: object, checkout: Path = CHECKOUT) -> Finished:
    return python("-m", "alexnet_jax", *arguments, checkout=checkout)


def pytorch(script: str, tuned: bool = True, **settings: object) -> Finished:
    """Tuned, it also gets an allocator that keeps its memory, on huge pages, as ours does."""
    allocator = TUNED_MALLOC | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    argument = json.dumps(settings | {"tuned": tuned}, default=str)
    return run([os.environ["TORCH_PYTHON"], PEERS / script, argument], ENVIRONMENT | (allocator if tuned else {}))
