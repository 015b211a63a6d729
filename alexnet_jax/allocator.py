"""Keeping XLA's scratch memory from one step to the next, with glibc on a CPU.

XLA allocates a step's scratch, about 1 GB, as one block and then frees it. glibc hands such a block back to
the kernel, and faulting it in again can take as long as the step. Merely forbidding that doubles the memory:
small allocations settle at the block's edge, and the next one no longer fits where the last one was.
"""

import ctypes
import mmap
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from alexnet_jax.gpus import usable_gpus

# Huge pages; one heap, as only the first can grow past 64 MB; and no caches, which would pin the block's edges.
TUNABLES = ":".join(f"glibc.malloc.{setting}" for setting in ("hugetlb=1", "arena_max=1", "tcache_count=0", "mxfast=0"))
M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -3, -4, -8
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}  # where glibc's own adjusting ends up
ROOM = 2**27  # bytes for small allocations, away from the block
PATIENCE = 0.2  # seconds

_TUNED = ContextVar("tuned", default=TUNABLES in os.environ.get("GLIBC_TUNABLES", ""))


def _may_tune() -> bool:
    """Not over the user's own settings, and not on a machine with a GPU."""
    chosen = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return not chosen and platform.libc_ver()[0] == "glibc" and not usable_gpus()


def restart_tuned() -> None:
    """For the command. glibc reads some of its settings only when a process starts."""
    if _may_tune():
        tunables = f"{os.environ.get('GLIBC_TUNABLES', '')}:{TUNABLES}".lstrip(":")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": tunables})


@contextmanager
def tuned() -> Iterator[None]:
    """For a process that cannot restart: as much of TUNABLES as `mallopt` allows.

    A thread keeps the heap that it first allocated from, so this helps most before JAX has run anything.
    """
    if may_tune := _may_tune():
        _libc().mallopt(M_ARENA_MAX, 1)
        _libc().mallopt(M_MXFAST, 0)
    token = _TUNED.set(_TUNED.get() or may_tune)
    try:
        yield
    finally:
        _TUNED.reset(token)


@contextmanager
def scratch_kept(scratch: int = 0, state: int = 0) -> Iterator[Callable[[], None]]:
    """For a run of steps, with so many bytes of scratch and of state. In an untuned process it does nothing.

    Yields a function to call between steps.
    """
    if not _TUNED.get():
        yield lambda: None
        return
    libc = _libc()
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    # Free rooms, kept apart by allocated walls. Each is too small for the block, so the block goes beyond them, and
    # everything smaller, such as a checkpoint's copies of the state, goes inside. Untouched, they cost no memory.
    size = max(ROOM, scratch * 2 // 3)
    rooms, walls = zip(*((libc.malloc(size), libc.malloc(ROOM)) for _ in range(1 + 3 * state // size)), strict=True)
    for room in rooms:
        libc.free(room)

    def place() -> int:
        """Where the next block would lie."""
        libc.free(address := libc.malloc(scratch))
        return address or 0

    def settle_at(address: int) -> int:
        libc.madvise(address - address % mmap.PAGESIZE, scratch, mmap.MADV_HUGEPAGE)
        return address

    home = settle_at(place())

    def wait_for_block() -> None:
        """XLA frees it just after the step's results are ready. A step that starts sooner would get a second one."""
        nonlocal home
        deadline = time.monotonic() + PATIENCE
        while (address := place()) >= home + scratch:
            if time.monotonic() > deadline:  # something else has settled there
                home = settle_at(address)
                libc.malloc_trim(0)
            time.sleep(0.0005)

    try:
        yield wait_for_block if scratch > ROOM else lambda: None
    finally:
        for wall in walls:
            libc.free(wall)
        for setting, value in USUAL.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def give_back() -> None:
    """Returns the pages of whatever is free, the scratch block among them, to the kernel."""
    if _TUNED.get():
        _libc().malloc_trim(0)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
