"""From a config to a job: everything checked and settled, with nothing compiled and no run folder made."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from alexnet_jax.config import Config, Preprocessing, override, refuse_idle_fields
from alexnet_jax.console import note
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.memory import short_side
from alexnet_jax.data.order import choose_stripes
from alexnet_jax.errors import UserError
from alexnet_jax.gpus import has_nvlink, why_gpus_are_unused
from alexnet_jax.model.layers import Dense, Network
from alexnet_jax.model.module import IMAGENET_CLASSES
from alexnet_jax.model.trained import Trained
from alexnet_jax.model.variants import DEFAULT, as_variant
from alexnet_jax.ops.backend import cpu_has_bfloat16
from alexnet_jax.ops.kernels import choose_kernels
from alexnet_jax.parallel.cluster import allgather, host_ids
from alexnet_jax.parallel.cost import HARDWARE, Hardware
from alexnet_jax.parallel.planner import candidates, check_batch, rank
from alexnet_jax.parallel.sharded import Sharded, make_mesh
from alexnet_jax.runs.opening import open_data, watches_plateaus, with_validation
from alexnet_jax.runs.resuming import refuse_changes, refuse_other_run
from alexnet_jax.store.folder import Record, Resolved, checked_path, earlier_run
from alexnet_jax.store.models import read_model
from alexnet_jax.training.job import Job
from alexnet_jax.training.stages import check_functions, check_stages, stage_ends
from alexnet_jax.training.start import check_edits, check_inherited, choose_colours, choose_network, choose_resize

IMAGENET_IMAGES = 1_281_167  # `synthetic` has as many


def run_folder(config: Config) -> Path:
    data = Path(config.data or "shapes").absolute().name.removeprefix("tfds:").partition(".")[0]
    return checked_path(config.out or f"runs/{config.name}" + ("" if data in (config.name, "shapes") else f"-{data}"))


def settle(
    config: Config, devices: list[Any], *, classes: int | None = None, images: Any = None, val: Any = None
) -> Job:
    """`images` are data in memory, in place of `config.data`. What can be refused without the data is refused first."""
    folder = run_folder(config)
    _check_needs(config, len(devices), has_data=images is not None or config.data is not None)
    check_functions(config)
    if images is not None and not (
        config.model.image_size or as_variant(config.model.variant).image_size or config.init
    ):
        config = override(config, {"model.image_size": short_side(images)})  # a table has no size of its own
    if earlier := earlier_run(folder):
        record, data, source = _resumed(folder, earlier, _spelled_out(config, val), len(devices), images, val)
    else:
        refuse_idle_fields(config)
        record, data, source = _new(_spelled_out(config, val), len(devices), classes, images, val)
    config, network, hardware = record.config, record.network, hardware_at_hand(devices)
    if classes not in (None, network.classes):
        raise UserError(f"The model has {classes} classes, and the data has {network.classes}. Leave out `classes`.")
    assert config.batch_size and record.resolved.precision
    plan = rank(
        network, config.mesh, len(devices), config.batch_size, record.resolved.precision, hardware, config.accumulate
    )[0]
    if config.mesh.update_every_round:
        record = replace(record, resolved=replace(record.resolved, mesh=str(plan)))
    if earlier:
        refuse_other_run(folder, earlier, record)
    return Job(
        record,
        folder,
        data,
        source,
        plan,
        Sharded(network, plan.layout, make_mesh(devices, plan.layout), choose_kernels()),
    )


type Settled = tuple[Record, Dataset | None, Trained | None]


def _new(config: Config, devices: int, classes: int | None, images: Any, val: Any) -> Settled:
    source = read_model(config.init) if config.init else None
    network = choose_network(config, source, classes or IMAGENET_CLASSES)
    resize = choose_resize(config, source, network.image_size, None if images is None else short_side(images))
    check_edits(config.model, network)
    check_stages(config, network)
    if source:
        check_inherited(config, source, network)
    _check_mesh(config, network, devices)

    data = with_validation(open_data(config, resize, images, classes), val, config, resize)
    if watches_plateaus(config) and data and "val" not in data.splits:
        raise UserError("A plateau schedule watches validation images, and there are none. Hold some out, or give val.")
    names = data.classes if data else tuple(map(str, range(network.classes)))
    examples = len(data.splits["train"]) if data else IMAGENET_IMAGES
    if config.batch_size is None and config.reference_batch > examples:
        parts = devices * config.accumulate
        config = replace(config, batch_size=max(parts, 2 ** int(math.log2(examples)) // parts * parts))
        note(f"The batch shrinks to {config.batch_size}, to fit {examples} training images.")
    config, batch, steps = _with_length(config, examples)

    colours = choose_colours(config, source, (data.mean, data.std) if data else None)
    preprocessing = Preprocessing(resize, network.image_size, *colours, data.levels if data else None)
    network = replace(network, head=(*network.head[:-1], Dense(len(names))))
    resolved = Resolved(choose_precision(config.precision), choose_stripes(examples, batch), stage_ends(config, steps))
    return Record(config, network, names, preprocessing, examples, _fingerprint(data), resolved), data, source


def _resumed(folder: Path, earlier: Record, config: Config, devices: int, images: Any, val: Any) -> Settled:
    """The run keeps its table, preprocessing, images and all that it resolved. Format 1 recorded less of that."""
    if config.batch_size is None and config.reference_batch > earlier.examples:
        config = replace(config, batch_size=earlier.config.batch_size)
    config, _, steps = _with_length(config, earlier.examples)
    refuse_changes(folder, earlier, config)
    _check_mesh(config, earlier.network, devices)
    assert earlier.config.steps
    ends = earlier.resolved.stage_ends or stage_ends(config, earlier.config.steps)
    precision = earlier.resolved.precision or choose_precision(config.precision)
    resolved = replace(earlier.resolved, precision=precision, stage_ends=(*ends[:-1], steps))
    resize = earlier.preprocessing.resize
    data = with_validation(open_data(config, resize, images, len(earlier.classes), earlier), val, config, resize)
    return replace(earlier, config=config, fingerprint=_fingerprint(data), resolved=resolved), data, None


def _fingerprint(data: Dataset | None) -> str:
    return data.fingerprint if data else "synthetic"


def _spelled_out(config: Config, val: Any) -> Config:
    """The config with the defaults that depend on its other fields, and with an absolute path to the data."""
    changes: dict[str, Any] = {}
    if config.data and (path := Path(config.data).expanduser()).exists():
        changes["data"] = str(path.absolute())
    if not (config.model.variant or config.init):
        changes["model.variant"] = DEFAULT
    if val is not None and config.input.val_fraction:
        raise UserError("--input.val-fraction would have no effect, since val gives the validation images.")
    if config.data and config.input.val_fraction is None and (val is not None or watches_plateaus(config)):
        changes["input.val_fraction"] = 0.1 if val is None else 0.0  # test images must not set the learning rate
    return override(config, changes)


def _with_length(config: Config, examples: int) -> tuple[Config, int, int]:
    """The config with its batch size and steps filled in; the batch size; and the steps."""
    batch = config.batch_size or config.reference_batch
    steps = config.steps or max(len(config.stages), round(config.epochs * examples / batch))
    return replace(config, batch_size=batch, steps=steps), batch, steps


def planned_network(config: Config, classes: int) -> tuple[Network, int]:
    """The network that a run would have, and its images' short side. torchvision's are known without its download."""
    if config.init == "torchvision":
        config = replace(config, init=None, model=replace(config.model, variant="torchvision"))
    source = read_model(config.init) if config.init else None
    network = choose_network(config, source, classes)
    return network, choose_resize(config, source, network.image_size)


def prepare_data(config: Config, data: str) -> Dataset:
    """The data as a run of this config would open it."""
    _, resize = planned_network(config, 2)
    if dataset := open_data(_spelled_out(replace(config, data=data), None), resize):
        return dataset
    raise UserError("synthetic is made on the device, so there is nothing to prepare.")


def _check_needs(config: Config, devices: int, has_data: bool) -> None:
    needs = [] if has_data else ["--data: a folder or archive of images, or `synthetic` to time it"]
    if (wanted := config.mesh.devices) not in (None, devices):
        cause = why_gpus_are_unused() if jax.default_backend() == "cpu" else None
        needs.append(
            f"{wanted} devices, and JAX found {devices} ({jax.default_backend()}). {f'{cause} ' if cause else ''}"
            f"Simulate them with --fake-devices {wanted}, or use these with --mesh.devices {devices}"
        )
    if needs:
        raise UserError(f"{config.name} needs {'. It also needs '.join(needs)}.")
    if config.processes not in (1, jax.process_count()):
        raise UserError("fit runs in the processes that JAX has joined. To start more, give `train` a Config.")


def _check_mesh(config: Config, network: Network, devices: int) -> None:
    batch = config.batch_size or config.reference_batch
    check_batch(batch, devices, config.accumulate)
    candidates(network, config.mesh, devices, batch, "float32")


def choose_precision(requested: str | None) -> str:
    if requested not in (None, "fastest"):
        return str(requested)
    quicker = jax.default_backend() != "cpu" or (requested == "fastest" and all(allgather(cpu_has_bfloat16())))
    return "bfloat16" if quicker else "float32"


def hardware_name(devices: list[Any]) -> str:
    """The nearest of the named kinds. Across hosts it assumes the slower network, where a wrong guess costs most."""
    return "cpu" if devices[0].platform == "cpu" else "h100-ethernet" if has_nvlink(devices[0].device_kind) else "pcie"


def hardware_at_hand(devices: list[Any]) -> Hardware:
    return replace(HARDWARE[hardware_name(devices)], per_host=len(devices) // len(set(host_ids())))
