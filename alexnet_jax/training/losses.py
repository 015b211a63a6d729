"""The built-in losses, and the training error. Labels are class numbers (N,) or probabilities (N, classes)."""

import jax
import optax

type Batch = dict[str, jax.Array]  # "image", "label", and whatever else the data or a transform adds


def cross_entropy(logits: jax.Array, batch: Batch, *, kind: str = "softmax", smoothing: float = 0.0) -> jax.Array:
    """For each example. `logistic` sums over independent units."""
    labels = batch["label"]
    targets = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype) if labels.ndim == 1 else labels
    targets = optax.smooth_labels(targets, smoothing)
    if kind == "logistic":
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(1)
    return optax.softmax_cross_entropy(logits, targets)


def top1_error(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return (logits.argmax(1) != (labels if labels.ndim == 1 else labels.argmax(1))).mean(dtype=logits.dtype)
