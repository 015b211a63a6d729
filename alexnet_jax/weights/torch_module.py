"""A table as the source of a PyTorch module, and its weights as that module's state dict."""

from string import Template
from typing import Any

import numpy as np

from alexnet_jax.model import layers
from alexnet_jax.model.layers import Node
from alexnet_jax.model.trained import Trained
from alexnet_jax.weights.arrays import aligned_copy, untranslatable
from alexnet_jax.weights.metadata import class_names

KEYS = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}

SOURCE = Template('''\
"""An AlexNet, exported by alexnet-jax. It needs PyTorch, NumPy, Pillow, and the .npz file of the same name.

    logits = load()(preprocess("photo.jpg")[None])
    print(CLASSES[logits.argmax()], $probabilities.max())
"""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

RESIZE, CROP = $resize, $crop
MEAN = $mean
STD = $std
LEVELS = $levels  # black and white, in files of more than 8 bits
$helpers

class AlexNet(nn.Module):
    """From normalised images (N, 3, CROP, CROP) to logits (N, $count)."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(OrderedDict(
$features
        ))
        self.classifier = nn.Sequential(OrderedDict(
$classifier
        ))

    def forward(self, images):
        maps = self.features(images)
        return self.classifier(maps.permute(0, 2, 3, 1).flatten(1))  # by row, column and channel


def load(device="cpu"):
    """The trained model, in evaluation mode. NumPy checks each array's CRC-32 as it reads it."""
    model = AlexNet()
    with np.load(Path(__file__).with_suffix(".npz")) as weights:
        model.load_state_dict({key: torch.from_numpy(weights[key]) for key in weights})
    return model.to(device).eval()


def read(image):
    """A picture's values, upright."""
    image = image if isinstance(image, Image.Image) else Image.open(image)
    if LEVELS and image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", "")):
        raise ValueError("Pillow reads only 8 bits of a colour. Give this picture as an array (height, width, 3).")
    image = ImageOps.exif_transpose(image)
    return np.asarray(image if image.mode == "F" or image.mode.startswith("I") else image.convert("RGBA"))


def preprocess(image):
    """From a path, an open file, a PIL image or an array to the model's input (3, CROP, CROP)."""
    values = image if isinstance(image, np.ndarray) else read(image)
    if values.dtype != np.uint8:
        whites = (1, 255, 65535) if values.dtype.kind == "f" else (65535,) if values.itemsize == 2 else (255, 65535)
        values = np.nan_to_num(values.astype(np.float32))
        black, white = LEVELS or (0, next((level for level in whites if values.max() <= level), values.max()))
        values = ((values.clip(black, white) - black) / (white - black) * 255).round().astype(np.uint8)
    image = Image.fromarray(values).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image = image.resize([RESIZE * side // min(image.size) for side in image.size], Image.Resampling.BILINEAR)
    left, top = (round((side - RESIZE) / 2) + round((RESIZE - CROP) / 2) for side in image.size)
    pixels = np.asarray(image)[top : top + CROP, left : left + CROP] / 255
    return torch.tensor((pixels - MEAN) / STD, dtype=torch.float32).permute(2, 0, 1)


CLASSES = [$unnamed
$classes
]
''')

# The layers that PyTorch lacks. A module gets those that it uses.
HELPERS = {
    "LRN": '''

class LRN(nn.Module):
    """x / (k + scale * sum of squares)^0.75 over five neighbouring channels, which stop at a tower's edge."""

    def __init__(self, k, scale, towers):
        super().__init__()
        self.k, self.scale, self.towers = k, scale, towers

    def forward(self, x):
        towers = x.reshape(x.shape[0] * self.towers, x.shape[1] // self.towers, -1)
        return nn.functional.local_response_norm(towers, 5, 5 * self.scale, 0.75, self.k).reshape(x.shape)
''',
    "Root": '''

class Root(nn.Module):
    """A square root, which evens out the long tail of pretrained features."""

    def __init__(self, epsilon):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x):
        return (x.relu() + self.epsilon).sqrt()
''',
}


def to_torch(trained: Trained) -> tuple[str, dict[str, np.ndarray]]:
    """The module's source, and its state dict. Class names enter the source only as literals, by `repr`."""
    network, lines, tensors = trained.network, {}, {}
    for part, nodes in (("features", network.trunk_nodes), ("classifier", network.head_nodes)):
        lines[part] = "\n".join(f"{'':12}{line}," for node in nodes for line in _constructors(node))
        for node in nodes:
            for key, array in {**trained.params.get(node.name, {}), **trained.stats.get(node.name, {})}.items():
                tensors[f"{part}.{node.name}.{KEYS[key]}"] = _outputs_first(array)
    kinds = {type(node.layer).__name__ for node in network.nodes}
    source = SOURCE.substitute(
        lines | {key: repr(np.asarray(value).tolist()) for key, value in vars(trained.preprocessing).items()},
        helpers="".join(helper for kind, helper in HELPERS.items() if kind in kinds),
        probabilities="logits.sigmoid()" if network.loss == "logistic" else "logits.softmax(1)",
        count=network.classes,
        unnamed="" if trained.classes else "  # the outputs' numbers: their names were not known",
        classes="\n".join(f"    {str(name)!r}," for name in class_names(trained)),
    )
    return source, tensors


def _outputs_first(array: Any) -> np.ndarray:
    """PyTorch's kernels are (filters, inputs, height, width) or (units, inputs)."""
    return aligned_copy(np.transpose(np.asarray(array), (3, 2, 0, 1) if array.ndim == 4 else None))


def _constructors(node: Node) -> list[str]:
    """`name=nn.Layer(...)`, after a layer that pads where PyTorch's own padding, equal on all sides, will not do."""
    name, inputs, bias = node.name, node.input[-1], "" if "bias" in node.parameters else ", bias=False"
    match node.layer:
        case layers.Conv(filters, size, stride, _, groups) as conv:
            before, after = conv.edges
            options = f"stride={stride}, padding={min(before, after)}{f', groups={groups}' * (groups > 1)}{bias}"
            uneven = (max(before - after, 0), max(after - before, 0)) * 2
            pad = [f"{name}_pad=nn.ZeroPad2d({uneven})"] if before != after else []
            return [*pad, f"{name}=nn.Conv2d({inputs}, {filters}, {size}, {options})"]
        case layers.Pool(size, stride, padding):
            pad = [f"{name}_pad=nn.ConstantPad2d({(0, padding) * 2}, -torch.inf)"] if padding else []
            return [*pad, f"{name}=nn.MaxPool2d({size}, stride={stride})"]
        case layers.AverageTo(size):
            return [f"{name}=nn.AdaptiveAvgPool2d({size})"]
        case layers.LRN(k, scale, towers):
            return [f"{name}=LRN(k={k}, scale={scale}, towers={towers})"]
        case layers.BatchNorm(epsilon):
            return [f"{name}=nn.BatchNorm{1 if node.in_head else 2}d({inputs}, eps={epsilon})"]
        case layers.ReLU() | layers.Tanh():
            return [f"{name}=nn.{type(node.layer).__name__}()"]
        case layers.Root(epsilon):
            return [f"{name}=Root({epsilon})"]
        case layers.Dropout(rate):
            return [f"{name}=nn.Dropout({rate})"]
        case layers.Dense(units):
            return [f"{name}=nn.Linear({inputs}, {units}{bias})"]
    raise untranslatable(node, "PyTorch")
