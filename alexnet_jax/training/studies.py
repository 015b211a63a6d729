"""The paper's comparisons: tables of config overrides."""

from dataclasses import dataclass
from typing import Any

type Changes = dict[str, Any]  # by dotted name, as on the command line


@dataclass(frozen=True)
class Study:
    """A claim, and the runs that test it.

    Attributes:
      title: of its table and its plot.
      claim: a sentence.
      arms: by name, what each changes in the base config.
      comparisons: pairs of an arm and its control. Empty: every other arm against the first.
      rates: multiples of the learning rate. Each arm trains at all, and is compared at the one that fits soonest.
    """

    title: str
    claim: str
    arms: dict[str, Changes]
    comparisons: tuple[tuple[str, str], ...] = ()
    rates: tuple[float, ...] = (1,)


NO_AUGMENTATION = {"augment.flip": False, "augment.translate": 0}
NO_DROPOUT = {"model.dropout": 0.0}
UNREGULARISED = NO_AUGMENTATION | NO_DROPOUT | {"optimizer.weight_decay": 0.0}
LRN = {"model.lrn": "paper"}
# Weights this small pass a signal only from pixels of 0 to 255, and LRN's constants were chosen for those too.
AS_IN_2012 = {"model.init": "paper", "input.normalize": "mean", "learning_rate": 0.01}
FAST = {"model.batch_norm": True, "optimizer.name": "nesterov", "learning_rate": 0.1, "reference_batch": 125}
FAST |= {"schedule.kind": "cosine", "label_smoothing": 0.1, "average": 0.999}
LARS = {"optimizer.name": "lars", "learning_rate": 2, "optimizer.bias_rate": 0.02}
PARTS_LEFT_OUT = {
    "LRN for batch norm": FAST | {"model.batch_norm": False, "model.lrn": "convnet", "learning_rate": 0.025},
    "no warm-up": FAST | {"schedule.warmup": 0.0},
    "steps for cosine": FAST | {"schedule.kind": "steps", "schedule.milestones": (0.33, 0.67)},
    "no smoothing": FAST | {"label_smoothing": 0.0},
    "no averaging": FAST | {"average": 0.0},
    "batch × 8": FAST | {"batch_size": 1000},
}

STUDIES = {
    "relu": Study(
        "ReLU against tanh",
        "With no regularisation, and each at its best learning rate, ReLUs reach 25% training error six times sooner.",
        {"tanh": UNREGULARISED | {"model.activation": "tanh"}, "ReLU": UNREGULARISED},
        rates=(0.5, 1, 2),
    ),
    "lrn": Study(
        "Local response normalisation",
        "It lowers top-1 error by 1.4 points on ImageNet, and from 13% to 11% on CIFAR-10.",
        {"2012, no LRN": AS_IN_2012, "2012, LRN": AS_IN_2012 | LRN, "He, no LRN": {}, "He, LRN": LRN},
        comparisons=(("2012, LRN", "2012, no LRN"), ("He, LRN", "He, no LRN")),
    ),
    "pooling": Study(
        "Overlapping pooling",
        "It lowers top-1 error by 0.4 points on ImageNet.",
        {"plain": {"model.pooling": "plain"}, "overlapping": {}},
    ),
    "dropout": Study(
        "Dropout",
        "Without it the network overfits substantially. With it, converging takes about twice the steps.",
        {
            "without": NO_DROPOUT,
            "with": {},
            "without, unaugmented": NO_AUGMENTATION | NO_DROPOUT,
            "with, unaugmented": NO_AUGMENTATION,
        },
        comparisons=(("with", "without"), ("with, unaugmented", "without, unaugmented")),
    ),
    "augmentation": Study(
        "Shifts and flips", "Without them the network overfits substantially.", {"without": NO_AUGMENTATION, "with": {}}
    ),
    "towers": Study(
        "Two towers against one",
        "Two towers lower top-1 error by 1.7 points against one tower with half the filters in conv1 to conv4.",
        {
            "one, half as wide": {"model.filters": (32, 96, 192, 128, 256)},
            "two": {"model.towers": 2},
            "one, as wide": {},
        },
    ),
    "initialisation": Study(
        "Initialisation",
        "Gaussians of 0.01, with biases of 1 in most layers, speed up early learning by keeping ReLUs active.",
        {"He": {}, "PyTorch": {"model.init": "pytorch"}, "paper": AS_IN_2012 | LRN},
    ),
    "fast": Study(
        "The parts of imagenet_fast",
        "Each part helps, and LARS does better than plain momentum at eight times the batch.",
        {"all": FAST} | PARTS_LEFT_OUT | {"batch × 8, LARS": FAST | LARS | {"batch_size": 1000}},
        comparisons=(*((arm, "all") for arm in PARTS_LEFT_OUT), ("batch × 8, LARS", "batch × 8")),
    ),
}
