"""One pass of a run's model over a sample of its images, small enough to take about a second."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.data.pack import Split
from alexnet_jax.inference.classifier import Classifier
from alexnet_jax.inference.forward import central
from alexnet_jax.inference.pictures import split_batches
from alexnet_jax.inference.scores import log_probabilities, top_classes
from alexnet_jax.model.layers import CLASSIFIER, Network, Node, ReLU, Tanh

BATCH, MOST_IMAGES = 64, 2048
BUDGET = 180e9  # multiplications: under a second on two cores
PIXEL_COST = 2000  # the multiplications that take as long as reading a pixel
PER_CLASS = 8  # training images, at least: with fewer, no neighbour could be a near one
SATURATED = 0.99  # tanh has 2% of its gradient left there


@dataclass(frozen=True)
class Sample:
    """Some images of a split, and the network's response to each."""

    split: Split
    indices: np.ndarray  # (N,)
    size: int  # of the crop
    top: np.ndarray  # (N, up to 5): the likeliest classes
    probabilities: np.ndarray  # of those classes
    features: np.ndarray  # (N, units): what the classifier reads
    activity: dict[str, np.ndarray]  # (N, units) by layer: the share of a unit's outputs that pass a gradient

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels[self.indices]

    def pixels(self, row: int) -> np.ndarray:
        return central(self.split.view(self.indices[row]), self.size)


def affordable(network: Network) -> int:
    """How many images to look at. Beside an accelerator, reading them is all that takes time."""
    arithmetic = sum(node.multiplications for node in network.nodes) if jax.default_backend() == "cpu" else 0
    cost = arithmetic + PIXEL_COST * network.image_size**2
    return min(MOST_IMAGES, 2 * BATCH * max(1, round(BUDGET / cost / (2 * BATCH))))


def probe(model: Classifier, train: Split, held_out: Split | None) -> tuple[Sample, Sample | None]:
    """A sample of each. With many classes, training images come from those of the first held-out ones."""
    count, random = affordable(model.network), np.random.default_rng(0)
    if held_out is None:
        return _sample(model, train, random.permutation(len(train))[:count]), None
    held = _sample(model, held_out, random.permutation(len(held_out))[: count // 2])
    count -= BATCH * math.ceil(len(held) / BATCH)
    pool = random.permutation(len(train))
    if len(train) > count < PER_CLASS * model.network.classes:
        learnt = held.labels[np.isin(held.labels, train.labels)].tolist()
        classes = list(dict.fromkeys(learnt))[: count // PER_CLASS]
        pool = pool[np.argsort(~np.isin(train.labels[pool], classes), kind="stable")]
    return _sample(model, train, pool[:count]), held


def _sample(model: Classifier, split: Split, indices: np.ndarray) -> Sample:
    network, batches = model.network, []
    names = tuple(node.name for node in (*_activations(network), *network.nodes[-2:]))
    responses = model.over(
        split_batches(split, indices, BATCH), lambda forward, *given: forward.layers(*given, names, _response)
    )
    for _, (log_probs, *others) in responses:
        top = top_classes(log_probs)
        batches.append((top, np.exp(np.take_along_axis(log_probs, top, 1)), *others))
    top, probabilities, features, activity = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    by_block = {node.block: activity[node.name] for node in _activations(network)}
    return Sample(split, indices, network.image_size, top, probabilities, features, by_block)


def _activations(network: Network) -> list[Node]:
    return [node for node in network.nodes if isinstance(node.layer, ReLU | Tanh)]


def _response(network: Network, outputs: dict[str, jax.Array]) -> tuple[Any, ...]:
    activity = {}
    for node in _activations(network):
        x = outputs[node.name]
        active = x > 0 if isinstance(node.layer, ReLU) else jnp.abs(x) < SATURATED
        activity[node.name] = active.mean(range(1, x.ndim - 1))
    features = outputs[network.nodes[-2].name]
    return log_probabilities(outputs[CLASSIFIER], network), features.reshape(len(features), -1), activity
