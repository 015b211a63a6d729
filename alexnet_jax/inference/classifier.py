"""A trained model, ready to be asked about pictures."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from alexnet_jax.allocator import scratch_kept
from alexnet_jax.config import Preprocessing
from alexnet_jax.data.names import display_name
from alexnet_jax.errors import UserError
from alexnet_jax.inference.explanation import feature_maps, grad_cam, heat_picture
from alexnet_jax.inference.forward import Forward
from alexnet_jax.inference.pictures import Pictures, Skip, ViewBatch, picture_batches
from alexnet_jax.inference.scores import fetched, log_probabilities, top_classes
from alexnet_jax.model.layers import CLASSIFIER, Network
from alexnet_jax.model.module import AlexNet
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.parallel.cluster import cache_programs
from alexnet_jax.parallel.sharded import Sharded
from alexnet_jax.store.models import whole_model
from alexnet_jax.weights.metadata import class_names

type Compute = Callable[[Forward, Weights, jax.Array], Any]  # from a batch's views to arrays with a row for each


def load(model: str | Path, classes: str | Path | Sequence[str] | None = None) -> "Classifier":
    """Open a run folder, a .pth or .safetensors file, or "torchvision".

    `classes` names its outputs in their order: a sequence, or a text file with a name on each line.
    """
    return Classifier(whole_model(model, classes), source=model)


@dataclass(frozen=True)
class Answer:
    picture: Any
    top: list[dict[str, Any]]  # as from `Classifier.predict`
    features: np.ndarray | None
    explanation: Image.Image | None  # Grad-CAM's heat beside the crop


class Classifier:
    """Each method takes pictures, one or many, and gives a row for each.

    A picture is a path, a file's bytes, a file open for reading bytes, a PIL image or a uint8 array. A folder stands
    for the pictures under it, in the order of `list_pictures`. An unreadable picture raises a `UserError`, unless
    `skip(picture, error)` is given to be told of it.

    Attributes:
        classes: the outputs' names. Where nobody named them they are numbers, and `named` is false.
        module, variables: the Flax module, and what its `apply` takes.
        network, preprocessing: the table of layers, and how a picture becomes its input.
    """

    def __init__(self, trained: Trained, source: str | Path | None = None) -> None:
        cache_programs()
        self.network, self.preprocessing, self.source = trained.network, trained.preprocessing, source
        self.classes, self.named = list(class_names(trained)), bool(trained.classes)
        self.weights = Weights(trained.params, trained.stats)
        self.module, self.variables = AlexNet(self.network), self.weights.variables
        self._placed: dict[int, tuple[Forward, Weights]] = {}

    def predict(self, images: Pictures, skip: Skip | None = None, *, top: int = 5) -> list[list[dict[str, Any]]]:
        """The likeliest classes: `label` to show, `class` as the data names it, and `probability`."""
        return [answer.top for answer in self.answers(images, skip, top=top)]

    def logits(self, images: Pictures, skip: Skip | None = None) -> np.ndarray:
        """(pictures, classes)."""
        return self.layer(CLASSIFIER, images, skip)

    def features(self, images: Pictures, skip: Skip | None = None) -> np.ndarray:
        """What the classifier reads, (pictures, units): fc7's activations, in the standard heads."""
        return self.layer(self.network.nodes[-2].name, images, skip).reshape(-1, *self.network.nodes[-1].input)

    def layer(self, name: str, images: Pictures, skip: Skip | None = None) -> np.ndarray:
        """Any layer's output, by its name in `network.nodes`. Maps are (pictures, height, width, channels)."""
        shape = self.network.between(None, name)[-1].output
        return self._gathered(images, skip, shape, lambda forward, *given: forward.layers(*given, (name,))[name])

    def grad_cam(self, images: Pictures, skip: Skip | None = None, *, layer: str | None = None) -> np.ndarray:
        """The evidence for each picture's likeliest class over the central crop: (pictures, height, width).

        `layer` is by default the last convolution's activation.
        """
        node = self.network.between(None, layer or feature_maps(self.network)[-1])[-1]
        if len(node.output) != 3:
            raise UserError(f"{layer} has no feature maps. Choose one of: {', '.join(feature_maps(self.network))}.")
        return self._gathered(images, skip, node.output[:2], lambda *given: grad_cam(*given, layer=node.name))

    def answers(
        self, images: Pictures, skip: Skip | None = None, *, top: int = 5, features: bool = False, explain: bool = False
    ) -> Iterator[Answer]:
        """All that is asked for about each picture, from one decoding, in memory that is bounded by a batch."""
        if top < 1:
            raise UserError(f"top is {top}, but must be at least 1.")
        read = self.network.nodes[-2].name

        def compute(forward: Forward, weights: Weights, views: jax.Array) -> tuple[Any, Any]:
            heat = grad_cam(forward, weights, views, layer=feature_maps(self.network)[-1]) if explain else None
            return forward.layers(weights, views, (read, CLASSIFIER) if features else (CLASSIFIER,)), heat

        for batch, (outputs, heat) in self.over(picture_batches(images, self.preprocessing, skip), compute):
            probabilities = np.exp(log_probabilities(outputs[CLASSIFIER], self.network))
            for row, (picture, likeliest) in enumerate(zip(batch.items, top_classes(probabilities, top), strict=True)):
                yield Answer(
                    picture,
                    [self._entry(index, probabilities[row, index]) for index in likeliest],
                    outputs[read][row].ravel() if features else None,
                    heat_picture(batch.views[row], self.network.image_size, heat[row]) if explain else None,
                )

    def over(self, batches: Iterable[ViewBatch], compute: Compute) -> Iterator[tuple[ViewBatch, Any]]:
        """Each batch with what `compute` makes of it, on the host and without the padding."""
        with scratch_kept():
            for batch, result in fetched((batch, compute(*self.place(batch.views))) for batch in batches):
                yield batch, jax.tree.map(itemgetter(slice(len(batch.items))), result)

    def place(self, views: np.ndarray | jax.Array) -> tuple[Forward, Weights, jax.Array]:
        """The forward pass, the weights and the views, on as many of this process's devices as divide the views."""
        count = math.gcd(len(views), jax.local_device_count())
        if count not in self._placed:
            # Tables compare a user's layers by name, which says nothing of their code.
            make = _forward.__wrapped__ if self.network.custom_nodes else _forward
            forward = make(self.network, self.preprocessing, count)
            self._placed[count] = forward, jax.device_put(self.weights, forward.sharded.on(jax.P()))
        forward, weights = self._placed[count]
        return forward, weights, jax.device_put(views, forward.sharded.on(forward.sharded.batch))

    def _gathered(self, images: Pictures, skip: Skip | None, shape: tuple[int, ...], compute: Compute) -> np.ndarray:
        results = self.over(picture_batches(images, self.preprocessing, skip), compute)
        return np.concatenate([np.empty((0, *shape), np.float32), *(rows for _, rows in results)])

    def _entry(self, index: int, probability: float) -> dict[str, Any]:
        return {
            "label": display_name(self.classes[index]),
            "class": self.classes[index],
            "probability": float(probability),
        }


@lru_cache(maxsize=8)
def _forward(network: Network, preprocessing: Preprocessing, devices: int) -> Forward:
    """Models with the same table, such as those of an ensemble, share their programs."""
    return Forward(Sharded.on_devices(network, jax.local_devices()[:devices]), preprocessing)
