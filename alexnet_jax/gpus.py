"""Counting GPUs without starting JAX, which would claim them all."""

import importlib.util
import os
import subprocess


def visible_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name not in ("", "-1") for name in visible.split(","))
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def usable_gpus() -> int:
    """None without the `cuda` extra, or if JAX is told to keep to the CPU."""
    wanted = importlib.util.find_spec("jax_plugins") and os.environ.get("JAX_PLATFORMS") != "cpu"
    return visible_gpus() if wanted else 0
