"""Keeping XLA's scratch memory from one step to the next, with glibc on a CPU.

XLA allocates a step's scratch, about 1 GB, as one block and then frees it. glibc hands such a block back to
the kernel, and faulting it in again can take as long as the step. Merely forbidding that doubles the memory:
small allocations settle at the block's edge, and the next one no longer fits where the last one was.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from alexnet_jax.gpus import usable_gpus

# Huge pages; one heap, as only the first can grow past 64 MB; and no caches, which would pin the block's edges.
TUNABLES = ":".join(f"glibc.malloc.{setting}" for setting in ("hugetlb=1", "arena_max=1", "tcache_count=0", "mxfast=0"))
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
ROOM = 2**27  # bytes for small allocations, away from the block


def restart_tuned() -> None:
    """glibc reads its settings only when a process starts. A machine with a GPU keeps the defaults."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and "glibc.malloc" not in tunables and not usable_gpus():
        environment = os.environ | {"GLIBC_TUNABLES": f"{tunables}:{TUNABLES}".lstrip(":")}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


@contextmanager
def scratch_kept() -> Iterator[Callable[[], None]]:
    """For a run of steps; yields a function to call between them. Without TUNABLES it does nothing."""
    if TUNABLES not in os.environ.get("GLIBC_TUNABLES", "") or sys.platform != "linux":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.free.argtypes, libc.sbrk.argtypes = [ctypes.c_void_p], [ctypes.c_ssize_t]
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    room, wall = libc.malloc(ROOM), libc.malloc(ROOM)  # never touched, so they cost nothing
    libc.free(room)
    tops: list[int] = []

    def tidy() -> None:
        """Now and then XLA frees a block just after asking for the next. Give the spare one back."""
        if (top := libc.sbrk(0)) > max(tops, default=0) + ROOM:
            tops.append(top)
            if len(tops) > 1:
                libc.malloc_trim(0)

    try:
        yield tidy
    finally:
        libc.free(wall)
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.malloc_trim(0)
