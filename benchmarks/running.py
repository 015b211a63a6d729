"""Starting our commands and the peers' scripts, and timing them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
ENVIRONMENT = dict(os.environ, PYTHONDONTWRITEBYTECODE="")  # nobody should be timed compiling Python
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000", "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_bytes: int


def run(command: list[object], environment: dict[str, str] | None = None) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=output, stderr=errors, env=ENVIRONMENT | (environment or {}))
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{' '.join(words)[:200]} failed:\n{errors.read()[-2000:]}")
        return Finished(output.read(), seconds, usage.ru_maxrss * 1024)


def alexnet(*arguments: object) -> Finished:
    return run([sys.executable, "-m", "alexnet_jax", *arguments])


def pytorch(script: str, tuned: bool = True, **settings: object) -> Finished:
    """Tuned, it also gets an allocator that keeps its memory, on huge pages, as ours does."""
    allocator = TUNED_MALLOC | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    argument = json.dumps(settings | {"tuned": tuned}, default=str)
    return run([os.environ["TORCH_PYTHON"], PEERS / script, argument], allocator if tuned else None)
