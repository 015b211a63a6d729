"""`plan`: every layout of a config on some devices, with what its step costs and what its input allows."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from alexnet_jax.config import Config, load_config, override, validate
from alexnet_jax.console import note
from alexnet_jax.data.pages import planned_bytes
from alexnet_jax.model.module import IMAGENET_CLASSES
from alexnet_jax.parallel.cost import BYTES, HARDWARE, Hardware
from alexnet_jax.parallel.planner import Plan, compare, is_pinned
from alexnet_jax.runs.measure import measure as measure_here
from alexnet_jax.runs.processes import run_processes
from alexnet_jax.runs.settle import IMAGENET_IMAGES, planned_network

# Crops of 224 pixels a second on an H100's host: from one core, by the pack's encoding; and to one device.
CORE_RATES, SENDING_RATE = {"jpeg": 1240, "raw": 5350}, 77_000


def plan(
    config: Config | str | Path,
    devices: int,
    *,
    hardware: str | None = None,
    classes: int = IMAGENET_CLASSES,
    images: int = IMAGENET_IMAGES,
    measure: bool = False,
    **figures: float,
) -> list[dict[str, Any]]:
    """Every valid layout and mesh shape, the quickest first. It needs neither data nor devices, unless it measures.

    Args:
      config: a `Config`, or its name or file. A layout of the user's own in it is compared with the built-in ones.
      devices: how many to plan for.
      hardware: a name in `HARDWARE`. None: h100-nvlink, or with `measure` the nearest to what is here.
      classes: of the data.
      images: the number of training images.
      measure: also time each plan on the devices at hand, which a CPU simulates.
      **figures: fields of `Hardware`, in place of the named one's.

    Returns:
      A dict for each plan, as `alexnet plan --json` prints them.
    """
    config = validate(load_config(config) if isinstance(config, str | Path) else config)
    batch, timings = config.batch_size or config.reference_batch, {}
    if config.batch_size is None and batch % devices:
        batch = max(devices, batch - batch % devices)
        note(f"The config's batch does not divide over {devices} devices. This plan is for --batch-size {batch}.")
    name = hardware or "h100-nvlink"
    precision = str(config.precision if config.precision in BYTES else "float32" if name == "cpu" else "bfloat16")
    if measure:
        config = override(config, {"batch_size": batch, "mesh.devices": devices})
        found, precision, timings = (
            run_processes(measure_here, config) if config.processes > 1 else measure_here(config)
        )
        name = hardware or found
    (network, resize), machine = planned_network(config, classes), replace(HARDWARE[name], **figures)  # type: ignore[arg-type]
    if network.custom_nodes:
        own = ", ".join(node.name for node in network.custom_nodes)
        note(f"The arithmetic of your own layers ({own}), and what they send, cannot be planned and is left out.")
    rows = []
    for each in compare(network, config.mesh, devices, batch, precision, machine, config.accumulate):
        row = {"layout": each.name, "data": each.layout.data, "model": each.layout.model, "batch_size": batch}
        row |= {"pinned": is_pinned(each, config.mesh), "hardware": name, "precision": precision} | asdict(each.cost)
        row["predicted_images_per_second"] = batch / each.cost.predicted_seconds
        row |= _input(each, machine, batch, images, resize, network.image_size)
        rows.append(row | ({"measured_seconds": timings[str(each)]} if timings else {}))
    return rows


def _input(plan: Plan, hardware: Hardware, batch: int, images: int, resize: int, crop: int) -> dict[str, Any]:
    """Whether the images would stay on the devices, and the images a second that streaming them would allow."""
    layout, rate = plan.layout, batch / plan.cost.predicted_seconds
    devices, shards = layout.data * layout.model, math.prod(getattr(layout, axis) for axis in layout.batch_axes)
    held = planned_bytes(images, resize=resize, devices=shards, batch=batch)
    per_core = {encoding: each * (224 / crop) ** 2 for encoding, each in CORE_RATES.items()}
    most = min(rate, devices * SENDING_RATE * (224 / crop) ** 2)
    return {
        "resident_bytes_per_device": held,
        "input_place": "device" if held + plan.cost.reserved_bytes <= 1e9 * hardware.capacity_gbytes else "host",
        "streamed_images_per_second": {k: min(most, devices * hardware.cores * each) for k, each in per_core.items()},
        "input_cores": {encoding: math.ceil(rate / each) for encoding, each in per_core.items()},
    }
