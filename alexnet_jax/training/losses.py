"""The built-in losses, and the training error. Labels are class numbers (N,) or probabilities (N, classes)."""

from collections.abc import Sequence

import jax
import numpy as np
import optax

type Batch = dict[str, jax.Array]  # "image", "label", and whatever else the data or a transform adds
ADJUSTMENT = 1.25  # Bayes' rule gives 1, but a network that fits its training images favours large classes more


def logit_offsets(counts: Sequence[int]) -> np.ndarray | None:
    """What to add to the logits in training, so that without it they treat classes of these sizes as equally common.

    This is logit adjustment (Menon et al., 2021). None if the sizes are equal. A class without images gets 0.
    """
    sizes = np.array(counts)
    mean = sizes[sizes > 0].mean()
    offsets = ADJUSTMENT * np.log(np.where(sizes > 0, sizes, mean) / mean)
    return offsets.astype(np.float32) if offsets.any() else None


def cross_entropy(
    logits: jax.Array, batch: Batch, *, kind: str = "softmax", smoothing: float = 0.0, offsets: np.ndarray | None = None
) -> jax.Array:
    """For each example. `logistic` sums over independent units. `offsets` are those of `logit_offsets`."""
    labels = batch["label"]
    targets = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype) if labels.ndim == 1 else labels
    if offsets is None:
        targets = optax.smooth_labels(targets, smoothing)
    else:  # smoothed evenly, every image would teach that a rare class is likelier than its offset says
        logits, targets = logits + offsets, (1 - smoothing) * targets + smoothing * jax.nn.softmax(offsets)
    if kind == "logistic":
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(1)
    return optax.softmax_cross_entropy(logits, targets)


def top1_error(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return (logits.argmax(1) != (labels if labels.ndim == 1 else labels.argmax(1))).mean(dtype=logits.dtype)
