"""Weights and inputs that the tests share. NumPy alone, so that PyTorch's process can import it too."""

import math

import numpy as np

SHAPES = {
    "features.0": (64, 3, 11, 11),
    "features.3": (192, 64, 5, 5),
    "features.6": (384, 192, 3, 3),
    "features.8": (256, 384, 3, 3),
    "features.10": (256, 256, 3, 3),
    "classifier.1": (4096, 9216),
    "classifier.4": (4096, 4096),
    "classifier.6": (7, 4096),
}


# A run that diverges magnifies rounding, so the rate is low. The decay is large enough to show in ten steps.
RATE, MOMENTUM, DECAY = 3e-5, 0.9, 5.0


def noise(seed, *shape):
    """Uniform, with a variance of 1. RandomState, because its stream is the same in every NumPy."""
    cycle = np.random.RandomState(seed).uniform(-(3**0.5), 3**0.5, 100_003).astype(np.float32)
    return np.resize(cycle, shape)


def state_dict(part=""):
    """torchvision's AlexNet with seven classes, or the keys of it that start with `part`."""
    tensors = {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        if name.startswith(part):
            gain = 0.02 if name == "classifier.6" else 2
            tensors[f"{name}.weight"] = noise(seed, *shape) * math.sqrt(gain / math.prod(shape[1:]))
            tensors[f"{name}.bias"] = noise(100 + seed, shape[0]) / 10
    return tensors


def images(side):
    """Normalised, (2, 3, side, side)."""
    return noise(side, 2, 3, side, side)


def batches():
    """Ten of four uint8 images (4, 224, 224, 3) and their labels."""
    random = np.random.RandomState(0)
    patterns = random.randint(0, 192, (7, 7, 7, 3)).repeat(32, 1).repeat(32, 2)
    for labels in random.randint(0, 7, (10, 4)):
        yield (patterns[labels] + random.randint(0, 64, (4, 224, 224, 3))).astype(np.uint8), labels
