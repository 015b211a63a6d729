"""Likely wrong labels: those that a classifier, fitted to all the other images, most firmly contradicts.

The classifier is kernel ridge regression on pretrained features, in which rare classes weigh more. Its
prediction for an image that it was not fitted to needs no second fit: with p the prediction, t the one-hot label and
h the image's leverage, it is (p − h t) / (1 − h). Past `LANDMARKS` images the kernel is Nyström's approximation
(Williams and Seeger, 2001), so time and memory grow in proportion to the images.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.inference.classifier import Classifier
from alexnet_jax.inference.explanation import feature_maps
from alexnet_jax.inference.forward import Forward
from alexnet_jax.inference.pictures import ViewBatch
from alexnet_jax.model.layers import Network
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.ops.pooling import average_to, max_pool
from alexnet_jax.parallel.sharded import subtree

LAYERS, GRID = 3, 3  # an image's features are the last three convolutions' maps, averaged to 3 × 3
SMALL_SIDE = 128  # pixels
RIDGE = 0.3
LANDMARKS = 2048
CHUNK = 1024  # images

type FeatureSource = Callable[[np.ndarray], Iterable[np.ndarray]]  # from images' numbers to their features, in batches


class FeatureExtractor:
    """An image's features: those of its central crop, and those of its whole view and mirror image at a smaller size.

    The second part makes up for photos that are small or blurred.
    """

    def __init__(self, trained: Trained) -> None:
        network = trained.network
        trunk = replace(trained, params=subtree(network.trunk_nodes, trained.params))
        self.names, self.side = tuple(feature_maps(network)[-LAYERS:]), min(network.image_size, SMALL_SIDE)
        self.model = Classifier(trunk)
        self.small = Classifier(replace(trunk, network=replace(network, image_size=self.side)))
        self.settings = LAYERS, GRID, self.side
        self.bytes_each = 4 * 2 * GRID**2 * sum(node.output[-1] for node in network.nodes if node.name in self.names)

    def __call__(self, batches: Iterable[ViewBatch]) -> Iterator[np.ndarray]:
        """Each batch's features, (images, units)."""
        for _, (crop, whole, mirrored) in self.model.over(batches, self._compute):
            yield np.hstack([_unit(crop), _unit(whole + mirrored)])

    def _compute(self, forward: Forward, weights: Weights, views: jax.Array) -> list[jax.Array]:
        small = jax.image.resize(views, (len(views), self.side, self.side, 3), "bilinear")
        passes = [(forward, weights, views), self.small.place(small), self.small.place(jnp.flip(small, 2))]
        return [each.layers(weights, views, self.names, _pooled) for each, weights, views in passes]


def _pooled(_: Network, outputs: dict[str, jax.Array]) -> jax.Array:
    """Square roots even out the long tail of activations, and each layer gets the same norm."""
    parts = []
    for maps in outputs.values():
        maps = max_pool(maps, 3, 2, 0, 1) if maps.shape[1] > 2 * GRID else maps
        roots = jnp.sign(maps) * jnp.sqrt(jnp.abs(maps))
        parts.append(_unit(average_to(roots, min(GRID, maps.shape[1]), 1).reshape(len(maps), -1)))
    return jnp.concatenate(parts, 1)


def _unit(rows: Any) -> Any:
    return rows / ((rows**2).sum(1, keepdims=True) ** 0.5 + 1e-12)


def kernel_features(features: FeatureSource, count: int) -> np.ndarray:
    """Rows whose dot products are exp(cos − 1) of the images' centred features: (count, up to LANDMARKS)."""
    order = np.random.default_rng(0).permutation(count)
    landmarks = np.concatenate(list(features(order[:LANDMARKS])))
    centre = landmarks.mean(0)
    anchors = _unit(landmarks - centre)

    def kernel(rows: np.ndarray) -> np.ndarray:
        return np.exp(_unit(rows - centre) @ anchors.T - 1, dtype=np.float64)

    values, vectors = np.linalg.eigh(among_landmarks := kernel(landmarks))
    whiten = vectors[:, values > 1e-4] / np.sqrt(values[values > 1e-4])
    rows, done = np.empty((count, whiten.shape[1]), np.float16), 0
    for part in itertools.chain([among_landmarks], map(kernel, features(order[LANDMARKS:]))):
        rows[order[done : done + len(part)]] = part @ whiten
        done += len(part)
    return rows


def left_out_predictions(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """In chunks, each image's prediction (images, classes) by a ridge regression on all the others."""
    sizes = np.bincount(labels)
    weights = sizes[labels] ** -0.5  # with 1 / size, a class of one would claim the images around it
    weights /= weights.mean()
    chunks = [slice(start, start + CHUNK) for start in range(0, len(labels), CHUNK)]
    gram, sums = RIDGE * np.eye(rows.shape[1]), np.zeros((len(sizes), rows.shape[1]))
    for chunk in chunks:
        weighted = rows[chunk] * weights[chunk, None]
        gram += weighted.T @ rows[chunk].astype(np.float64)
        np.add.at(sums, labels[chunk], weighted)
    inverse = np.linalg.inv(gram)
    for chunk in chunks:
        solved = rows[chunk].astype(np.float64) @ inverse
        leverage, predictions = weights[chunk] * (solved * rows[chunk]).sum(1), solved @ sums.T
        predictions[np.arange(len(solved)), labels[chunk]] -= leverage
        yield predictions / (1 - leverage[:, None])


def doubts(features: FeatureSource, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's likeliest class, and how much its label is in doubt: its lack of support, plus a rival's lead.

    The only image of its class cannot be judged by others, and keeps its label.
    """
    sizes, suggested, doubt = np.bincount(labels), [], []
    chunks = left_out_predictions(kernel_features(features, len(labels)), labels)
    for start, predictions in zip(range(0, len(labels), CHUNK), chunks, strict=True):
        given = labels[start : start + CHUNK]
        predictions[:, sizes == 0] = -np.inf
        suggested.append(np.where(sizes[given] > 1, predictions.argmax(1), given))
        doubt.append(predictions.max(1) - 2 * predictions[np.arange(len(given)), given])
    return np.concatenate(suggested), np.concatenate(doubt)
