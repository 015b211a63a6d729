"""Keeping XLA's scratch memory from one step to the next, with glibc on a CPU.

XLA allocates a step's scratch, about 1 GB, as one block and then frees it. glibc hands such a block back to
the kernel, and faulting it in again can take as long as the step. Merely forbidding that doubles the memory:
small allocations land in the freed block, so the next step's block no longer fits there and the heap grows.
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

# Huge pages; one arena, since only the main one can grow past 64 MB; and no free lists, whose chunks never merge.
TUNABLES = ":".join(f"glibc.malloc.{setting}" for setting in ("hugetlb=1", "arena_max=1", "tcache_count=0", "mxfast=0"))
M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -3, -4, -8
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}  # glibc's long-run values
GAP = 2**27  # bytes of heap that are set aside for small allocations
TIMEOUT = 0.2  # seconds to wait for XLA to free the block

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
    # Leave free gaps in the heap, with allocated spacers so that they cannot merge. malloc takes the smallest free
    # chunk that fits, so smaller allocations, such as a checkpoint's copies of the state, go into the gaps. The block
    # is too large for them and keeps its place above. Pages that are never written cost no memory.
    size = max(GAP, scratch * 2 // 3)
    gaps, spacers = zip(*((libc.malloc(size), libc.malloc(GAP)) for _ in range(1 + 3 * state // size)), strict=True)
    for gap in gaps:
        libc.free(gap)

    def next_address() -> int:
        """Where malloc would put a block now."""
        libc.free(address := libc.malloc(scratch))
        return address or 0

    def use_huge_pages(address: int) -> int:
        libc.madvise(address - address % mmap.PAGESIZE, scratch, mmap.MADV_HUGEPAGE)
        return address

    usual_address = use_huge_pages(next_address())

    def wait_for_block() -> None:
        """XLA frees the block just after a step's results are ready. A step begun sooner would need a second one."""
        nonlocal usual_address
        deadline = time.monotonic() + TIMEOUT
        while (address := next_address()) >= usual_address + scratch:
            if time.monotonic() > deadline:  # another allocation has taken its place
                usual_address = use_huge_pages(address)
                libc.malloc_trim(0)
            time.sleep(0.0005)

    try:
        yield wait_for_block if scratch > GAP else lambda: None
    finally:
        for spacer in spacers:
            libc.free(spacer)
        for setting, value in USUAL.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def release_free_memory() -> None:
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
