"""From a config to a job: everything checked and settled, with nothing compiled and no run folder made."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from alexnet_jax.config import Config, Optimizer, Preprocessing, Schedule, Stage, override
from alexnet_jax.console import note
from alexnet_jax.data.dataset import Dataset, open_dataset
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import Network
from alexnet_jax.model.trained import Trained
from alexnet_jax.ops.backend import cpu_has_bfloat16
from alexnet_jax.ops.kernels import choose_kernels
from alexnet_jax.parallel.cluster import everyones, host_ids
from alexnet_jax.parallel.cost import HARDWARE, Hardware
from alexnet_jax.parallel.planner import Plan, check_batch, rank
from alexnet_jax.parallel.sharded import Sharded, make_mesh
from alexnet_jax.store.folder import Record, refuse_changes
from alexnet_jax.store.models import read_model
from alexnet_jax.training.optimizers import batch_scaling
from alexnet_jax.training.start import choose_colours, choose_network, choose_resize, inherited
from alexnet_jax.training.step import Step

SYNTHETIC_CLASSES, SYNTHETIC_EXAMPLES = tuple(map(str, range(1000))), 1_281_167  # ImageNet's sizes


@dataclass(frozen=True)
class Phase:
    """A stage, with its place in the run and its step."""

    stage: Stage
    start: int
    end: int
    peak_rate: float
    schedule: Schedule
    step: Step


@dataclass(frozen=True)
class Job:
    record: Record
    folder: Path
    data: Dataset | None  # None for `synthetic`
    source: Trained | None  # --init, unless the run is resuming
    plan: Plan
    model: Sharded
    batch: int
    steps: int
    precision: str

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def epoch_steps(self) -> int:
        return max(1, round(self.record.examples / self.batch))

    def phases(self) -> list[Phase]:
        shares = list(itertools.accumulate(stage.share for stage in self.config.stages))
        edges = [0] + [round(self.steps * share / shares[-1]) for share in shares]
        return [
            self._phase(stage, *ends) for stage, ends in zip(self.config.stages, itertools.pairwise(edges), strict=True)
        ]

    def _phase(self, stage: Stage, start: int, end: int) -> Phase:
        config, rounds = self.config, self.plan.layout.model
        optimizer: Optimizer = stage.optimizer or config.optimizer
        rate = config.learning_rate * batch_scaling(optimizer, self.batch / config.reference_batch)
        round_rate = config.mesh.round_rate / rate if config.mesh.round_rate else batch_scaling(optimizer, 1 / rounds)
        step = Step(
            self.model,
            self.record.preprocessing,
            optimizer,
            self.precision,
            config.augment,
            self.data.pca if self.data else None,
            config.label_smoothing,
            config.average,
            config.accumulate,
            frozen_layers(stage, self.record.network),
            cached=self._can_cache(stage),
            deterministic=config.deterministic,
            round_rate=round_rate if config.mesh.update_every_round else None,
        )
        return Phase(stage, start, end, rate * stage.rate, stage.schedule or config.schedule, step)

    def _can_cache(self, stage: Stage) -> bool:
        """Past 2.5 GB of features, the frozen trunk runs in every step instead."""
        size = 2 * stage.cached_views * self.record.examples * math.prod(self.record.network.trunk_nodes[-1].output)
        return self.data is not None and 0 < size <= 2.5e9


def run_folder(config: Config) -> Path:
    data = Path(config.data or "").absolute().name.removeprefix("tfds:").partition(".")[0]
    return Path(config.out or f"runs/{config.name}" + ("" if data in (config.name, "shapes") else f"-{data}"))


def settle(config: Config, devices: list[Any], earlier: Record | None) -> Job:
    """Whatever can be refused without the data is refused before the data is packed."""
    _check_needs(config, len(devices))
    config, folder = _with_validation_for_plateaus(config), run_folder(config)
    if earlier:
        refuse_changes(folder, earlier.config, config)
    source = read_model(config.init) if config.init and not earlier else None
    network = earlier.network if earlier else choose_network(config, source, len(SYNTHETIC_CLASSES))
    resize = earlier.preprocessing.resize if earlier else choose_resize(config, source, network.image_size)
    precision, hardware = choose_precision(config.precision), hardware_at_hand(devices)
    batch = config.batch_size or config.reference_batch
    check_batch(batch, len(devices), config.accumulate)
    rank(network, config.mesh, len(devices), batch, precision, hardware)
    for stage in config.stages:
        frozen = frozen_layers(stage, network)
        if source:
            _check_inherited(config, frozen, source, network)

    data = None
    if config.data != "synthetic":
        data = open_dataset(str(config.data), config.input, resize=resize, pack_dir=config.pack_dir)
    classes, examples = (data.classes, len(data.splits["train"])) if data else (SYNTHETIC_CLASSES, SYNTHETIC_EXAMPLES)
    if config.batch_size is None and batch > examples:
        parts = len(devices) * config.accumulate
        batch = max(parts, 2 ** int(math.log2(examples)) // parts * parts)
        note(f"The batch shrinks to {batch}, to fit {examples} training images.")
    steps = config.steps or max(len(config.stages), round(config.epochs * examples / batch))
    path = Path(config.data or "")
    config = replace(config, batch_size=batch, steps=steps, data=str(path.absolute()) if path.exists() else config.data)
    fingerprint = data.fingerprint if data else "synthetic"
    if earlier:
        refuse_changes(folder, earlier.config, config)
        if earlier.fingerprint != fingerprint:
            raise UserError(
                f"{folder} was trained on other images than --data {config.data} holds. Choose another --out."
            )
        record = replace(earlier, config=config)
    else:
        colours = choose_colours(config, source, (data.mean, data.std) if data else None)
        network = choose_network(config, source, len(classes))
        record = Record(
            config, network, classes, Preprocessing(resize, network.image_size, *colours), examples, fingerprint
        )
    plan = rank(network, config.mesh, len(devices), batch, precision, hardware, config.accumulate)[0]
    model = Sharded(network, plan.layout, make_mesh(devices, plan.layout), choose_kernels())
    return Job(record, folder, data, source, plan, model, batch, steps, precision)


def prepare_data(config: Config, data: str) -> Dataset:
    """The data as a run of this config would open it. torchvision's sizes are known without its download."""
    if data == "synthetic":
        raise UserError("synthetic is made on the device, so there is nothing to prepare.")
    source = read_model(config.init) if config.init and config.init != "torchvision" else None
    resize = choose_resize(config, source, choose_network(config, source, 2).image_size)
    return open_dataset(data, _with_validation_for_plateaus(config).input, resize=resize, pack_dir=config.pack_dir)


def _with_validation_for_plateaus(config: Config) -> Config:
    """Test images must not steer the rate."""
    plateaus = any((stage.schedule or config.schedule).kind == "plateau" for stage in config.stages)
    return override(config, {"input.val_fraction": 0.1}) if plateaus and config.input.val_fraction is None else config


def _check_needs(config: Config, devices: int) -> None:
    needs = []
    if config.data is None:
        needs.append("--data: a folder or archive of images, or `synthetic` to time it")
    if (wanted := config.mesh.devices) not in (None, devices):
        needs.append(
            f"{wanted} devices, and JAX found {devices} ({jax.default_backend()}): install the `cuda` extra for GPUs, "
            f"simulate them with --fake-devices {wanted}, or use these with --mesh.devices {devices}"
        )
    if needs:
        raise UserError(f"{config.name} needs {'. It also needs '.join(needs)}.")
    if config.mesh.update_every_round and config.accumulate > 1:
        raise UserError("--mesh.update-every-round cannot be combined with --accumulate. Leave out one of them.")


def _check_inherited(config: Config, frozen: frozenset[str], source: Trained, network: Network) -> None:
    kept = inherited(source, network, ()).params
    for node in network.head_nodes:
        if node.parameters and node.name in frozen and node.name not in kept:
            raise UserError(
                f"{config.init} has no weights for this {node.name}, and a stage would freeze it untrained. "
                "Add --stages.0.first-layer head."
            )


def frozen_layers(stage: Stage, network: Network) -> frozenset[str]:
    """The convolutions and dense layers before the stage's first, each with the rest of its block."""
    blocks = [node.name for node in network.nodes if node.multiplications]
    convolutions = sum(node.multiplications > 0 for node in network.trunk_nodes)
    choices = {"head": convolutions} | {name: index for index, name in enumerate(blocks)}
    if stage.first_layer not in choices:
        raise UserError(f"A stage's first layer is {stage.first_layer}, but must be one of: {', '.join(choices)}.")
    if stage.cached_views and choices[stage.first_layer] < convolutions:
        raise UserError(f"A stage that trains {stage.first_layer} cannot cache features. Set its cached views to 0.")
    before = blocks[: choices[stage.first_layer]]
    return frozenset(node.name for node in network.nodes if node.name.partition("_")[0] in before)


def choose_precision(wish: str | None) -> str:
    if wish not in (None, "fastest"):
        return str(wish)
    quicker = jax.default_backend() != "cpu" or (wish == "fastest" and all(everyones(cpu_has_bfloat16())))
    return "bfloat16" if quicker else "float32"


def hardware_name(devices: list[Any]) -> str:
    """The nearest of the named kinds. Across hosts it assumes the slower network, where a wrong guess costs most."""
    nvlink = any(name in devices[0].device_kind for name in ("V100", "A100", "H100", "H200", "B200", "TPU"))
    return "cpu" if devices[0].platform == "cpu" else "h100-ethernet" if nvlink else "pcie"


def hardware_at_hand(devices: list[Any]) -> Hardware:
    return replace(HARDWARE[hardware_name(devices)], per_host=len(devices) // len(set(host_ids())))
