"""Everything that describes a run, as frozen dataclasses. Each field is also a command-line flag."""

import dataclasses
import math
import runpy
import types
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from alexnet_jax.errors import UserError, users_code

CONFIGS = Path(__file__).parent / "configs"

type Colour = tuple[float, float, float]
Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class Model:
    """A variant, and changes to it. None keeps what the variant's table says."""

    variant: Literal["paper", "caffe", "merged", "owt", "torchvision", "owt_bn", "small"] = "owt"
    init: Literal["he", "paper", "pytorch"] = "he"
    """How new weights are drawn."""
    loss: Literal["softmax", "logistic"] = "softmax"
    """logistic: the independent units of "One weird trick"."""
    activation: Literal["relu", "tanh"] = "relu"
    lrn: Literal["none", "paper", "convnet", "caffe"] | None = None
    """Local response normalisation after conv1 and conv2, in this convention."""
    pooling: Literal["overlapping", "plain"] = "overlapping"
    dropout: float | None = None
    batch_norm: bool | None = None
    """Batch norm in each convolutional block."""
    towers: Literal[1, 2] | None = None
    """Groups in conv2, conv4 and conv5."""
    filters: tuple[int, int, int, int, int] | None = None
    kernels: tuple[int, int, int, int, int] | None = None
    average_to: int | None = None
    """Average the last map down to this side. 1 is global average pooling."""
    units: int | None = None
    """Width of the hidden dense layers."""
    head: Literal["variant", "bottleneck", "linear", "auto"] = "variant"
    """auto: the head that --init brings, or linear if it brings none."""
    image_size: int | None = None
    """Side of the square that the network sees."""


@dataclass(frozen=True)
class Input:
    """How images are read, split, packed and cropped."""

    resize: int | None = None
    """Short side before cropping. None: 256 for crops of 224 or 227, in proportion for others, no margin under 64."""
    crop: Literal["random", "resized", "center"] = "random"
    """resized: torchvision's RandomResizedCrop."""
    encoding: Literal["auto", "jpeg", "raw"] = "auto"
    """How training images are packed. auto: JPEG unless they are small."""
    normalize: Literal["data", "imagenet", "mean"] = "data"
    """data: its own mean and deviation. imagenet: torchvision's. mean: 0-255 values less the mean, as in 2012."""
    val_fraction: float | None = None
    """Held out for validation if the data has no such split. None: a tenth, unless it has a test split."""
    test_fraction: float = 0.0
    """Held out as test images if the data has no test split."""
    train_per_class: int | None = None
    """Train on this many images of each class. The rest become the test split if there is none."""
    split_seed: int = 0
    place: Literal["auto", "device", "host"] = "auto"
    """Where the training images stay. auto: on the devices if they fit."""
    file_column: str | None = None
    """The column of a table that names the pictures. None: worked out from the table."""
    label_column: str | None = None
    """The column that holds their labels."""
    split_column: str | None = None
    """The column that holds their splits."""
    class_depth: int | None = None
    """How many folders down the classes lie: 1 for DATA/cat/. None: worked out from the folders."""


@dataclass(frozen=True)
class Augment:
    """What happens to each training crop, on the device."""

    flip: bool = True
    translate: int = 0
    """Largest shift, in pixels."""
    rotate: float = 0.0
    """Largest rotation, in degrees."""
    cutout: int = 0
    """Side of a square that is painted grey, in pixels."""
    pca_noise: float = 0.0
    """Deviation of the paper's colour noise (0.1 there)."""
    policy: Literal["none", "imagenet", "cifar"] = "none"
    """AutoAugment."""


@dataclass(frozen=True)
class Optimizer:
    name: Literal["sgd", "nesterov", "paper", "lars", "adam", "adamw", "muon"] = "sgd"
    """paper: SGD with the rate inside the momentum. muon: Muon for convolutions, Nesterov for the rest."""
    momentum: float = 0.9
    weight_decay: float = 5e-4
    decay_biases: bool = False
    """Whether biases and batch norm's scales decay too."""
    bias_rate: float = 1.0
    """Their learning rate, as a multiple."""
    trunk_rate: float = 1.0
    """The convolution kernels' learning rate, as a multiple."""
    trunk_decay: float = 1.0
    """Their weight decay, as a multiple."""


@dataclass(frozen=True)
class Schedule:
    kind: Literal["constant", "cosine", "linear", "steps", "plateau"] = "cosine"
    warmup: float = 0.0
    """Share of the stage over which the rate rises from zero."""
    milestones: tuple[float, ...] = ()
    """steps: the shares of the stage at which the rate is cut."""
    factor: float = 0.1
    """steps, plateau: what each cut multiplies the rate by."""
    patience: int = 2
    """plateau: epochs without a better validation loss that are let pass, as in PyTorch."""
    max_cuts: int | None = None
    """plateau: how many times at most."""


@dataclass(frozen=True)
class Stage:
    """A part of a run. Its optimizer starts afresh."""

    share: float = 1.0
    """Its length, relative to the other stages."""
    first_layer: str = "conv1"
    """Earlier layers are frozen. "head" freezes the whole trunk."""
    rate: float = 1.0
    """Its learning rate, as a multiple of the run's."""
    optimizer: Optimizer | None = None
    schedule: Schedule | None = None
    cached_views: int = 0
    """With a frozen trunk: compute the features of this many views of each image once, and train on those."""


@dataclass(frozen=True)
class Mesh:
    layout: Literal["auto", "replicated", "column", "broadcast", "exchange", "row", "towers"] = "auto"
    model: int | None = None
    """Devices that share the dense layers. None: the planner's choice."""
    wire: Precision | None = None
    """Type in which activations and convolution gradients travel. None: the run's precision."""
    update_every_round: bool = False
    """broadcast, exchange: update the dense layers after each round (the paper's variable batch size)."""
    round_rate: float | None = None
    """The dense layers' learning rate in that case. None: the run's, scaled to the round's batch."""
    devices: int | None = None
    """Insist on this many devices."""
    cpu_devices: int = 1
    """Devices to simulate when there is no accelerator."""


@dataclass(frozen=True)
class Config:
    """Train AlexNet."""

    name: str = "alexnet"
    """Names the default run folder."""
    data: str | None = None
    """A folder, an archive, a pack, tfds:NAME, cifar10, shapes or synthetic."""
    out: str | None = None
    """The run folder. None: one under runs/."""
    init: str | None = None
    """Start from these weights: a run folder, a .pth or .safetensors file, or torchvision."""
    epochs: float = 90
    steps: int | None = None
    """The length of the run, in place of epochs. The schedule stretches to it."""
    stop_at: int | None = None
    """Pause at this step."""
    batch_size: int | None = None
    """Global. None: the reference batch, shrunk to fit a smaller data set."""
    reference_batch: int = 128
    learning_rate: float = 0.01
    """At the reference batch. Other batches scale it: linearly, or by the root for Adam and Muon."""
    accumulate: int = 1
    """Micro-batches in each step, to save memory."""
    label_smoothing: float = 0.0
    average: float = 0.0
    """Evaluate a moving average of the weights, with this decay."""
    ten_crop: bool = False
    """Score the finished run on ten crops too."""
    seed: int = 0
    precision: Literal["float32", "bfloat16", "fastest"] | None = None
    """None: bfloat16 on a GPU, float32 on a CPU. fastest: bfloat16 on CPUs that have it too. Weights stay float32."""
    deterministic: bool = False
    """Use only GPU kernels that repeat bit for bit."""
    workers: int | None = None
    """Loader workers in each process. None: suited to the cores."""
    log_every: int = 20
    eval_every: int | None = None
    """Steps. None: about every epoch."""
    checkpoint_every: int | None = None
    """Steps. None: about every epoch, or about 2,000 if that is sooner."""
    pack_dir: str | None = None
    """None: the user's cache folder."""
    fake_devices: int | None = None
    """Simulate this many devices on the CPU in each process."""
    processes: int = 1
    """Start this many processes on this machine."""
    profile: bool = False
    """Write a trace of a few steps into the run folder."""
    model: Model = Model()
    input: Input = Input()
    augment: Augment = Augment()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    mesh: Mesh = Mesh()
    stages: tuple[Stage, ...] = (Stage(),)


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a network's input. It travels with the weights."""

    resize: int
    crop: int
    mean: Colour  # of pixels from 0 to 1
    std: Colour
    levels: tuple[float, float] | None = None  # black and white, in files of more than 8 bits


TORCHVISION_PREPROCESSING = Preprocessing(256, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def load_config(name: str | Path) -> Config:
    """The config in a Python file, or the built-in one of that name."""
    built_in = {path.stem: path for path in sorted(CONFIGS.glob("*.py"))}
    path = Path(name) if Path(name).is_file() else built_in.get(str(name))
    if path is None:
        raise UserError(f"No config {name}. Give a Python file, or one of: {', '.join(built_in)}.")
    with users_code(path, "A config is a Python file whose get_config() returns a Config."):
        config = runpy.run_path(str(path))["get_config"]()
    if not isinstance(config, Config):
        raise UserError(f"{path}: get_config() must return a Config, not {type(config).__name__}.")
    return dataclasses.replace(config, name=path.stem) if config.name == Config.name else config


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Every field by its dotted name, such as `mesh.layout` or `stages.0.rate`."""
    if dataclasses.is_dataclass(value):
        parts = vars(value)
    elif isinstance(value, tuple) and any(map(dataclasses.is_dataclass, value)):
        parts = {str(i): part for i, part in enumerate(value)}
    else:
        return {prefix[:-1]: value}
    return {k: v for name, part in parts.items() for k, v in flatten(part, f"{prefix}{name}.").items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def override[T](config: T, changes: dict[str, Any]) -> T:
    """A copy with fields changed, by dotted name."""
    for name, value in changes.items():
        field, _, rest = name.partition(".")
        if isinstance(config, tuple) and field.isdecimal() and (at := int(field)) < len(config):
            config = (*config[:at], override(config[at], {rest: value}) if rest else value, *config[at + 1 :])  # type: ignore[assignment]
            continue
        if not dataclasses.is_dataclass(config) or not hasattr(config, field):
            raise UserError(f"There is no field {field} among {', '.join(flatten(config))}.")
        value = override(getattr(config, field), {rest: value}) if rest else value
        config = dataclasses.replace(config, **{field: value})  # type: ignore[type-var]
    return config


def parse(kind: Any, value: Any, name: str = "") -> Any:
    """`value`, which may come from JSON or from a hand-written config, checked and made into a `kind`."""
    kind = getattr(kind, "__value__", kind)
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else parse(options[0], value, name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, kind | dict):
        fields, hints = value if isinstance(value, dict) else vars(value), typing.get_type_hints(kind)
        return kind(**{k: parse(hints[k], v, f"{name}.{k}".lstrip(".")) for k, v in fields.items()})
    if origin is tuple and isinstance(value, tuple | list) and (... in options or len(options) == len(value)):
        return tuple(parse(options[0], part, name) for part in value)
    if kind is str and isinstance(value, Path):
        return str(value)
    if (origin is Literal and value in options) or type(value) is kind or (kind, type(value)) == (float, int):
        return value
    expected = " or ".join(map(str, options)) if origin is Literal else getattr(kind, "__name__", kind)
    raise UserError(f"{flag(name)} is {value!r}, but must be {expected}.")


_POSITIVE = """epochs steps stop_at batch_size reference_batch learning_rate accumulate log_every eval_every
    checkpoint_every fake_devices processes filters kernels average_to units image_size resize train_per_class factor
    share rate round_rate model devices cpu_devices"""
_SHARES = "label_smoothing average dropout val_fraction test_fraction momentum warmup milestones"


def validate(config: Config) -> Config:
    """The config, once every field has the right type and lies in its range."""
    config = parse(Config, config)
    for name, value in flatten(config).items():
        field = name.rpartition(".")[2]
        for number in value if isinstance(value, tuple) else [value]:
            if not isinstance(number, int | float):
                continue
            if field in _POSITIVE.split() and not 0 < number < math.inf:
                raise UserError(f"{flag(name)} is {number}, but must be more than 0.")
            if field in _SHARES.split() and not 0 <= number < 1:
                raise UserError(f"{flag(name)} is {number}, but must be at least 0 and less than 1.")
            if not 0 <= number < 2**31:
                raise UserError(f"{flag(name)} is {number}, but must be from 0 to {2**31 - 1}.")
    if not config.stages:
        raise UserError("The config has no stages. Give it at least Stage().")
    return config
