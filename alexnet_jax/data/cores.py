"""How many threads to work with."""

import os


def cores() -> int:
    """The cores that this process may use. Only Linux can give it fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
