"""What can be known about the GPUs without starting JAX, which would claim them all."""

import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Cuda:
    """A build of JAX for NVIDIA GPUs: the extra that installs it, and the oldest driver and card that it runs on."""

    extra: str
    module: str
    driver: int
    capability: float


BUILDS = Cuda("cuda", "jax_cuda13_plugin", 580, 7.5), Cuda("cuda12", "jax_cuda12_plugin", 525, 5.2)


def visible_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name not in ("", "-1") for name in visible.split(","))
    return len(_cards())


def usable_gpus() -> int:
    """Zero without a CUDA build of JAX, or if JAX is told to keep to the CPU."""
    return visible_gpus() if installed_build() and os.environ.get("JAX_PLATFORMS") != "cpu" else 0


def installed_build() -> Cuda | None:
    return next((build for build in BUILDS if importlib.util.find_spec(build.module)), None)


def why_gpus_are_unused() -> str | None:
    """The cause and its fix, for when JAX cannot use this machine's NVIDIA GPUs. None if it has none."""
    if not (cards := _cards()):
        return None
    capability, driver, name = max(cards)
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return f"JAX_PLATFORMS=cpu keeps JAX off the {name}. Unset it."
    if not visible_gpus():
        return f"CUDA_VISIBLE_DEVICES hides the {name}. Unset it."
    installed = installed_build()
    fitting = [build for build in BUILDS if driver >= build.driver and capability >= build.capability]
    if installed in fitting:
        return f"JAX could not start CUDA on the {name}. Check that it is free, and unset LD_LIBRARY_PATH."
    if not fitting:
        oldest = BUILDS[-1]
        if capability < oldest.capability:
            return f"The {name} is too old for JAX, which needs compute capability {oldest.capability}."
        return f"NVIDIA's driver {driver} is too old for JAX. Update it to {oldest.driver} or later."
    advice = f"pip install '.[{fitting[0].extra}]'"
    if not installed:
        return f"JAX has no CUDA build for the {name}. In the checkout, run: {advice}"
    cause = f"The {name}" if capability < installed.capability else f"NVIDIA's driver {driver}"
    return f"{cause} is too old for the `{installed.extra}` extra. In a new environment, run: {advice}"


def has_nvlink(device_kind: str) -> bool:
    """Whether all such devices in a host are linked directly. The PCIe and NVL cards are bridged in pairs at most."""
    data_centre = re.search(r"\b([VAH]100|[AH]800|H20|G?[HB][23]00|TPU)\b", device_kind)
    return bool(data_centre) and not re.search(r"PCIE|NVL", device_kind.upper())


def slurm_gpus() -> list[int]:
    """This task's share of the GPUs that it sees, numbered as it sees them. Nodes may have unequal numbers of tasks."""
    env, gpus = os.environ, list(range(visible_gpus()))
    if len(gpus) < int(env.get("SLURM_GPUS_ON_NODE", 0)):
        return gpus  # Slurm shows this task only its own
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # "4(x2),1" is 4, 4 and 1
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return share(gpus, int(env["SLURM_LOCALID"]), tasks[int(env["SLURM_NODEID"])])


def share(items: list[int], index: int, count: int) -> list[int]:
    """One of `count` even shares. With too few items to go round, neighbours get the same one."""
    first = index * len(items) // count
    return items[first : max((index + 1) * len(items) // count, first + 1)]


def _cards() -> list[tuple[float, int, str]]:
    """Each GPU's compute capability, the driver's major version, and the GPU's name."""
    for fields in ("compute_cap,driver_version,name", "driver_version,name"):  # drivers before 510 lack the first
        try:
            listing = subprocess.run(
                ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"], capture_output=True, text=True
            )
        except FileNotFoundError:
            break
        if found := re.findall(r"(?m)^(?:(\d+\.\d), )?(\d{3,})\.[\d.]+, (.+)$", listing.stdout):
            return [(float(capability or "inf"), int(driver), name) for capability, driver, name in found]
    return []
