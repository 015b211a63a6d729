"""How programs are compiled and dispatched on each back end."""

import sys
from pathlib import Path
from typing import Any

import jax


def cpu_has_bfloat16() -> bool:
    """Elsewhere XLA widens it, which is slower than float32."""
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def compiler_options(deterministic: bool = False) -> dict[str, Any]:
    """On a CPU: the widest vectors, and one operation at a time, since each already uses every core.

    A GPU keeps XLA's defaults, with which its kernels were timed.
    """
    if jax.default_backend() == "cpu":
        return {"xla_cpu_prefer_vector_width": 512, "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return {"xla_gpu_deterministic_ops": True} if deterministic else {}


def runs_ahead() -> bool:
    """An accelerator is given its next steps while it works. A CPU would gain nothing, and need twice the scratch."""
    return jax.default_backend() != "cpu"


def wait_on_cpu[T](result: T) -> T:
    """`result`, which is ready unless the back end runs ahead."""
    return result if runs_ahead() else jax.block_until_ready(result)
