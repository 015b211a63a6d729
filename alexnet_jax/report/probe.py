"""One pass of a run's model over as many of its images as a moment allows."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.config import Preprocessing
from alexnet_jax.data.dataset import Split
from alexnet_jax.inference.scores import crops, probabilities
from alexnet_jax.model.layers import CLASSIFIER, Network, ReLU, Tanh
from alexnet_jax.model.module import AlexNet, normalise
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.parallel.cluster import cache_programs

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
    chances: np.ndarray  # (N, classes)
    features: np.ndarray  # (N, units): what the classifier reads
    activity: dict[str, np.ndarray]  # (N, units) by layer: the share of a unit's outputs that pass a gradient

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels[self.indices]

    def pixels(self, row: int) -> np.ndarray:
        return _centres(self.split, self.indices[[row]], self.size)[0]


def affordable(network: Network) -> int:
    """How many images to look at. Beside an accelerator, reading them is all that takes time."""
    arithmetic = sum(node.multiplications for node in network.nodes) if jax.default_backend() == "cpu" else 0
    cost = arithmetic + PIXEL_COST * network.image_size**2
    return min(MOST_IMAGES, 2 * BATCH * max(1, round(BUDGET / cost / (2 * BATCH))))


def probe(trained: Trained, train: Split, held_out: Split | None) -> tuple[Sample, Sample | None]:
    """A sample of each. With many classes, training images come from those of the first held-out ones."""
    cache_programs()
    weights = jax.device_put(Weights(trained.params, trained.stats), jax.local_devices()[0])
    count, random = affordable(trained.network), np.random.default_rng(0)
    if held_out is None:
        return _sample(trained, weights, train, random.permutation(len(train))[:count]), None
    held = _sample(trained, weights, held_out, random.permutation(len(held_out))[: count // 2])
    count -= BATCH * math.ceil(len(held) / BATCH)
    pool = random.permutation(len(train))
    if len(train) > count < PER_CLASS * trained.network.classes:
        learnt = held.labels[np.isin(held.labels, train.labels)].tolist()
        classes = list(dict.fromkeys(learnt))[: count // PER_CLASS]
        pool = pool[np.argsort(~np.isin(train.labels[pool], classes), kind="stable")]
    return _sample(trained, weights, train, pool[:count]), held


def _centres(split: Split, indices: np.ndarray, size: int) -> np.ndarray:
    return next(crops(split.views(indices), size))


def _sample(trained: Trained, weights: Weights, split: Split, indices: np.ndarray) -> Sample:
    network, batches = trained.network, []
    for start in range(0, len(indices), BATCH):
        images = _centres(split, indices[start : start + BATCH], network.image_size)
        padded = np.resize(images, (BATCH, *images.shape[1:]))
        batches.append(_respond(weights, padded, network, trained.preprocessing))
    logits, features, activity = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(indices)], *batches)
    return Sample(split, indices, network.image_size, probabilities(logits, network), features, activity)


@partial(jax.jit, static_argnums=(2, 3))
def _respond(
    weights: Weights, images: jax.Array, network: Network, preprocessing: Preprocessing
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    _, seen = AlexNet(network).apply(weights.variables, normalise(images, preprocessing), capture_intermediates=True)
    outputs, activity = {n.name: seen["intermediates"][n.name]["__call__"][0] for n in network.nodes}, {}
    for node in network.nodes:
        if isinstance(node.layer, ReLU | Tanh):
            x = outputs[node.name]
            active = x > 0 if isinstance(node.layer, ReLU) else jnp.abs(x) < SATURATED
            activity[node.name.partition("_")[0]] = active.mean(range(1, x.ndim - 1))
    return outputs[CLASSIFIER], outputs[network.nodes[-2].name].reshape(len(images), -1), activity
