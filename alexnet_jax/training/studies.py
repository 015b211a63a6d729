"""The paper's comparisons: tables of config overrides."""

from dataclasses import dataclass
from typing import Any

type Changes = dict[str, Any]  # by dotted name, as on the command line


@dataclass(frozen=True)
class Study:
    title: str
    claim: str
    arms: dict[str, Changes]


NO_AUGMENTATION = {"augment.flip": False, "augment.translate": 0}
UNREGULARISED = NO_AUGMENTATION | {"model.dropout": 0.0}
FAST = {"model.batch_norm": True, "optimizer.name": "nesterov", "learning_rate": 0.1, "reference_batch": 125}
FAST |= {"schedule.kind": "cosine", "label_smoothing": 0.1, "average": 0.999, "epochs": 8}
LARS = {"optimizer.name": "lars", "learning_rate": 2, "optimizer.bias_rate": 0.02}

STUDIES = {
    "relu": Study(
        "ReLU against tanh",
        "ReLUs reach 25% training error on CIFAR-10 six times sooner.",
        {"ReLU": UNREGULARISED, "tanh": UNREGULARISED | {"model.activation": "tanh"}},
    ),
    "lrn": Study(
        "Local response normalisation",
        "It lowers top-1 error by 1.4 points on ImageNet, and from 13% to 11% on CIFAR-10.",
        {"without": {}, "with": {"model.lrn": "paper"}},
    ),
    "pooling": Study(
        "Overlapping pooling",
        "It lowers top-1 error by 0.4 points on ImageNet.",
        {"overlapping": {}, "plain": {"model.pooling": "plain"}},
    ),
    "dropout": Study(
        "Dropout",
        "Without it the network overfits substantially. With it, converging takes about twice the steps.",
        {"with": NO_AUGMENTATION, "without": UNREGULARISED},
    ),
    "augmentation": Study(
        "Shifts and flips", "Without them the network overfits substantially.", {"with": {}, "without": NO_AUGMENTATION}
    ),
    "towers": Study(
        "Two towers against one",
        "Two towers lower top-1 error by 1.7 points against one tower with half the filters in conv1 to conv4.",
        {"two": {"model.towers": 2}, "one, half as wide": {"model.filters": (16, 32, 48, 48, 64)}, "one, as wide": {}},
    ),
    "initialisation": Study(
        "Initialisation",
        "Gaussians of 0.01, with biases of 1 in most layers, speed up early learning by keeping ReLUs active.",
        {"He": {}, "PyTorch": {"model.init": "pytorch"}, "paper": {"model.init": "paper"}},
    ),
    "fast": Study(
        "The parts of imagenet_fast",
        "Each part helps, and LARS does better than plain momentum at eight times the batch.",
        {
            "all": FAST,
            "LRN for batch norm": FAST | {"model.batch_norm": False, "model.lrn": "convnet", "learning_rate": 0.025},
            "no warm-up": FAST | {"schedule.warmup": 0.0},
            "steps for cosine": FAST | {"schedule.kind": "steps", "schedule.milestones": (0.33, 0.67)},
            "no smoothing": FAST | {"label_smoothing": 0.0},
            "no averaging": FAST | {"average": 0.0},
            "batch × 8": FAST | {"batch_size": 1000},
            "batch × 8, LARS": FAST | LARS | {"batch_size": 1000},
        },
    ),
}
