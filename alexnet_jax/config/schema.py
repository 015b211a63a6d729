"""The config's dataclasses. A field's annotation holds its rule, and its docstring is its flag's help."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from alexnet_jax.config.fields import Own, Range


def is_transformation(value: object) -> bool:
    """Whether it is an optax optimizer, complete with its learning rate."""
    return hasattr(value, "init") and hasattr(value, "update")


def _is_table(value: object) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "head")


type Colour = tuple[float, float, float]
Precision = Literal["float32", "bfloat16"]
VariantName = Literal["paper", "caffe", "merged", "owt", "torchvision", "owt_bn", "small"]
CropKind = Literal["random", "resized", "center"]
LayoutName = Literal["auto", "replicated", "column", "broadcast", "exchange", "row", "towers"]
Count = Annotated[int, Range("more than 0, and less than 2^31", lambda n: 0 < n < 2**31)]
Whole = Annotated[int, Range(f"from 0 to {2**31 - 1}", lambda n: 0 <= n < 2**31)]
Positive = Annotated[float, Range("more than 0", lambda x: 0 < x < math.inf)]
Amount = Annotated[float, Range("at least 0", lambda x: 0 <= x < math.inf)]
Share = Annotated[float, Range("at least 0 and less than 1", lambda x: 0 <= x < 1)]
Function = Annotated[Callable[..., Any], Own("a function", callable)]
TABLE = Own("a table of layers", _is_table)
LAYOUT = Own("a subclass of Layout", lambda value: isinstance(value, type))
OPTIMIZER = Own("an optax optimizer", lambda value: is_transformation(value) or callable(value))
SCHEDULE = Own("an optax schedule", callable)


@dataclass(frozen=True)
class Model:
    """A variant, and changes to it. None keeps what the variant's table says."""

    variant: Annotated[VariantName | None, TABLE] = None
    """None: owt, or the table that --init brings."""
    init: Literal["he", "paper", "pytorch"] = "he"
    """How new weights are drawn."""
    loss: Literal["softmax", "logistic"] = "softmax"
    """logistic: the independent units of "One weird trick"."""
    activation: Literal["relu", "tanh"] = "relu"
    lrn: Literal["none", "paper", "convnet", "caffe"] | None = None
    """Local response normalisation after conv1 and conv2, in this convention."""
    pooling: Literal["overlapping", "plain"] = "overlapping"
    dropout: Share | None = None
    batch_norm: bool | None = None
    """Batch norm in each convolutional block."""
    towers: Literal[1, 2] | None = None
    """Groups in conv2, conv4 and conv5."""
    filters: tuple[Count, ...] | None = None
    """One number for each convolution."""
    kernels: tuple[Count, ...] | None = None
    """The side of each convolution's filters."""
    average_to: Count | None = None
    """Average the last feature map down to this side. 1 is global average pooling."""
    units: Count | None = None
    """Width of the hidden dense layers."""
    head: Literal["variant", "bottleneck", "linear", "auto"] = "variant"
    """auto: the head that --init brings, or linear if it brings none."""
    image_size: Count | None = None
    """Side of the square that the network sees."""


@dataclass(frozen=True)
class Input:
    """How images are read, split, packed and cropped."""

    resize: Count | None = None
    """Short side before cropping. None: 256 for crops of 224 or 227, in proportion for others, no margin under 64."""
    crop: CropKind = "random"
    """resized: torchvision's RandomResizedCrop."""
    encoding: Literal["auto", "jpeg", "raw"] = "auto"
    """How training images are packed. auto: JPEG unless they are small."""
    normalize: Literal["data", "imagenet", "mean"] = "data"
    """data: its own mean and standard deviation. imagenet: torchvision's. mean: 0-255 less the mean, as in 2012."""
    val_fraction: Share | None = None
    """Held out for validation if the data has no such split. None: a tenth, unless it has a test split."""
    test_fraction: Share = 0.0
    """Held out as test images if the data has no test split."""
    train_per_class: Count | None = None
    """Train on this many images of each class. The rest become the test split if there is none."""
    split_seed: Whole = 0
    place: Literal["auto", "device", "host"] = "auto"
    """Where the training images stay. auto: on the devices if they fit."""
    file_column: str | None = None
    """The column of a table that names the pictures. None: worked out from the table."""
    label_column: str | None = None
    """The column that holds their labels."""
    split_column: str | None = None
    """The column that holds their splits."""
    class_depth: Count | None = None
    """How many folders down the classes lie: 1 for DATA/cat/. None: worked out from the folders."""


@dataclass(frozen=True)
class Augment:
    """What happens to each training crop, on the device."""

    flip: bool = True
    translate: Whole = 0
    """Largest shift, in pixels."""
    rotate: Amount = 0.0
    """Largest rotation, in degrees."""
    cutout: Whole = 0
    """Side of a square that is painted grey, in pixels."""
    pca_noise: Amount = 0.0
    """Standard deviation of the paper's colour noise (0.1 there)."""
    policy: Literal["none", "imagenet", "cifar"] = "none"
    """AutoAugment."""


@dataclass(frozen=True)
class Optimizer:
    name: Literal["sgd", "nesterov", "paper", "lars", "adam", "adamw", "muon"] = "sgd"
    """paper: SGD with the learning rate inside the momentum. muon: Muon for convolutions, Nesterov for the rest."""
    momentum: Share = 0.9
    weight_decay: Amount = 5e-4
    decay_biases: bool = False
    """Whether biases and batch norm's scales decay too."""
    bias_rate: Amount = 1.0
    """Their learning rate, as a multiple."""
    trunk_rate: Amount = 1.0
    """The convolution kernels' learning rate, as a multiple."""
    trunk_decay: Amount = 1.0
    """Their weight decay, as a multiple."""


@dataclass(frozen=True)
class Schedule:
    kind: Literal["constant", "cosine", "linear", "steps", "plateau"] = "cosine"
    warmup: Share = 0.0
    """Share of the stage over which the rate rises from zero."""
    milestones: tuple[Share, ...] = ()
    """steps: the shares of the stage at which the rate is cut."""
    factor: Positive = 0.1
    """steps, plateau: what each cut multiplies the rate by."""
    patience: Whole = 2
    """plateau: epochs without a better validation loss that are let pass, as in PyTorch."""
    max_cuts: Whole | None = None
    """plateau: the most cuts to make. None: no limit."""


@dataclass(frozen=True)
class Stage:
    """A part of a run. Its optimizer, schedule and moving average start afresh, unless it carries on."""

    share: Positive = 1.0
    """Its length, relative to the other stages."""
    first_layer: str = "conv1"
    """Earlier layers are frozen. "head" freezes the whole trunk."""
    rate: Positive = 1.0
    """Its learning rate, as a multiple of the run's."""
    optimizer: Annotated[Optimizer | None, OPTIMIZER] = None
    schedule: Annotated[Schedule | None, SCHEDULE] = None
    cached_views: Whole = 0
    """With a frozen trunk: compute the features of this many views of each image once, and train on those."""
    crop: CropKind | None = None
    """None: the run's --input.crop."""
    image_size: Count | None = None
    """Train on crops of this side, for progressive resizing. None: the model's, at which it is always scored."""
    carry_on: bool = False
    """Go on with the layers, optimizer, schedule and average of the stage before, as if the two were one."""


@dataclass(frozen=True)
class Mesh:
    layout: Annotated[LayoutName, LAYOUT] = "auto"
    model: Count | None = None
    """Devices that share the dense layers. None: the planner's choice."""
    wire: Precision | None = None
    """Type in which activations and convolution gradients travel. None: the run's precision."""
    update_every_round: bool = False
    """broadcast, exchange: update the dense layers after each round (the paper's variable batch size)."""
    round_rate: Positive | None = None
    """The dense layers' learning rate in that case. None: the run's, scaled to the round's batch."""
    devices: Count | None = None
    """Refuse to run unless there are this many devices."""
    cpu_devices: Count = 1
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
    epochs: Positive = 90
    steps: Count | None = None
    """The length of the run, in place of epochs. The schedule stretches to it."""
    stop_at: Count | None = None
    """Pause at this step."""
    batch_size: Count | None = None
    """Global. None: the reference batch, shrunk to fit a smaller data set."""
    reference_batch: Count = 128
    learning_rate: Positive = 0.01
    """At the reference batch. Other batches scale it: linearly, or by the square root for Adam and Muon."""
    accumulate: Count = 1
    """Micro-batches in each step, to save memory."""
    label_smoothing: Share = 0.0
    class_shares: Literal["data", "equal"] = "data"
    """How common the model takes each class to be: as in the training images, or equal, so that rare ones count."""
    average: Share = 0.0
    """Evaluate a moving average of the weights, with this decay."""
    ten_crop: bool = False
    """Score the finished run on ten crops too."""
    seed: Whole = 0
    precision: Literal["float32", "bfloat16", "fastest"] | None = None
    """None: bfloat16 on a GPU, float32 on a CPU. fastest: bfloat16 on CPUs that have it too. Weights stay float32."""
    deterministic: bool = False
    """Use only GPU kernels that repeat bit for bit."""
    workers: Whole | None = None
    """Loader workers in each process. None: suited to the cores."""
    log_every: Count = 20
    eval_every: Count | None = None
    """Steps. None: whole epochs, far enough apart that evaluating takes a few percent of the time."""
    checkpoint_every: Count | None = None
    """Steps. None: every five minutes."""
    pack_dir: str | None = None
    """None: the user's cache folder."""
    fake_devices: Count | None = None
    """Simulate this many devices on the CPU in each process."""
    processes: Count = 1
    """Start this many processes on this machine."""
    profile: bool = False
    """Write a trace of a few steps into the run folder."""
    model: Model = Model()
    input: Input = Input()
    augment: Augment = Augment()
    optimizer: Annotated[Optimizer, OPTIMIZER] = Optimizer()
    schedule: Annotated[Schedule, SCHEDULE] = Schedule()
    mesh: Mesh = Mesh()
    stages: tuple[Stage, ...] = (Stage(),)
    extend: bool = False
    """Let a longer --epochs or --steps continue the run. The last stage and its schedule stretch to the new length."""
    loss: Function | None = None
    """In a config file: loss(logits, batch), for each example."""
    transform: Function | None = None
    """In a config file: transform(batch, key), on the device."""
    callbacks: tuple[Function, ...] = ()
    """In a config file: each is called with every row of metrics.jsonl."""


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a network's input. It travels with the weights."""

    resize: int
    crop: int
    mean: Colour  # of pixels from 0 to 1
    std: Colour
    levels: tuple[float, float] | None = None  # black and white, in files of more than 8 bits


TORCHVISION_PREPROCESSING = Preprocessing(256, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
