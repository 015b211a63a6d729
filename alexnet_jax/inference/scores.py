"""From logits to probabilities, and from probabilities to accuracy, in memory that is bounded by the batch."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from alexnet_jax.data.names import display_name
from alexnet_jax.model.layers import Network

type Array = Any  # NumPy's or JAX's


def log_probabilities(logits: Array, network: Network) -> Array:
    """Of NumPy's or JAX's (n, classes) logits. Independent logistic units are scaled to sum to one."""
    xp = logits.__array_namespace__()
    if network.loss == "logistic":
        logits = -xp.logaddexp(0.0, -logits)
    logits = logits - logits.max(1, keepdims=True)
    return logits - xp.log(xp.exp(logits).sum(1, keepdims=True))


def top_classes(scores: np.ndarray, count: int = 5) -> np.ndarray:
    """Each row's likeliest classes. Of equals, the first class wins."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


@dataclass(frozen=True)
class Scores:
    top1: float
    top5: float
    count: int
    loss: float
    mean_class_recall: float  # over the classes that have images
    per_class: dict[str, float]  # likewise
    confusions: list[list[int]]  # [true class, predicted class, images], the right ones too
    unreadable: int
    classes: int
    counts: dict[str, int] = field(default_factory=dict)  # the images of every class, and 0 where it has none

    @property
    def not_scored(self) -> list[str]:
        return [name for name, count in self.counts.items() if not count]

    def __str__(self) -> str:
        top5 = f", top-5 {self.top5:.2%}" if self.classes > 5 else ""
        return f"top-1 {self.top1:.2%}{top5} on {self.count:,} images ({self.unreadable} unreadable)"

    def by_class(self, most: int = 30) -> list[str]:
        """A table's lines: up to `most` classes, the worst first, and as many of those that have no images."""
        ranked, absent = sorted(self.per_class, key=self.per_class.__getitem__), self.not_scored

        def row(result: str, images: int, name: str) -> str:
            return f"{result:>10}  {images:>7,} {'image ' if images == 1 else 'images'}  {name}"

        lines = [row(f"{self.per_class[name]:.1%}", self.counts[name], display_name(name)) for name in ranked[:most]]
        if len(ranked) > most:
            lines.append(f"{'':28}and {len(ranked) - most:,} better classes")
        lines += [row("not scored", 0, display_name(name)) for name in absent[:most]]
        if len(absent) > most:
            lines.append(row("not scored", 0, f"and {len(absent) - most:,} more classes"))
        among = f", over {len(ranked):,} of {self.classes:,} classes" if absent else ""
        return [*lines, row(f"{self.mean_class_recall:.1%}", self.count, f"mean class recall{among}")]


def score_predictions(batches: Iterable[tuple[Array, Array]], classes: Sequence[str], unreadable: int = 0) -> Scores:
    """The scores of batches of log-probabilities (n, classes) and labels (n,). Those labelled -1 do not count.

    Only a batch's sums and its pairs of true and predicted classes leave the device. A table of all pairs
    would grow with the square of the classes.

    If the arrays span processes, all must call this, and all get the same scores.
    """
    pairs: Counter[tuple[int, int]] = Counter()
    in_top5, loss = 0, 0.0
    sums = (_summing(getattr(log_probs, "sharding", None))(log_probs, labels) for log_probs, labels in batches)
    for labels, predicted, hits, losses in fetched(sums):
        pairs.update(zip(labels[labels >= 0].tolist(), predicted[labels >= 0].tolist(), strict=True))
        in_top5, loss = in_top5 + int(hits), loss + float(losses)
    confusions = [[true, predicted, images] for (true, predicted), images in sorted(pairs.items())]
    counts, total = class_counts(confusions, classes), pairs.total()
    per_class = {name: pairs[i, i] / counts[name] for i, name in enumerate(classes) if counts[name]}
    return Scores(
        top1=sum(pairs[i, i] for i in range(len(classes))) / total,
        top5=in_top5 / total,
        count=total,
        loss=loss / total,
        mean_class_recall=sum(per_class.values()) / len(per_class),
        per_class=per_class,
        confusions=confusions,
        unreadable=unreadable,
        classes=len(classes),
        counts=counts,
    )


def class_counts(confusions: list[list[int]], classes: Sequence[str]) -> dict[str, int]:
    counts = dict.fromkeys(classes, 0)
    for true, _, images in confusions:
        counts[classes[true]] += images
    return counts


def fetched[T](results: Iterable[T]) -> Iterator[T]:
    """Each result on the host, fetched only once the device has been given the next to work on."""
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield jax.device_get(result)


@cache
def _summing(sharding: jax.sharding.Sharding | None) -> Callable[[Array, Array], tuple[Array, ...]]:
    """`_sums`, with results that every process of the mesh can read."""
    whole = sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else None
    return jax.jit(_sums, out_shardings=whole)


def _sums(log_probs: jax.Array, labels: jax.Array) -> tuple[jax.Array, ...]:
    classes, label, real = jnp.arange(log_probs.shape[1]), labels[:, None], labels >= 0
    true = jnp.where(classes == label, log_probs, 0).sum(1, keepdims=True)
    ahead = ((log_probs > true) | ((log_probs == true) & (classes < label))).sum(1)  # as in `top_classes`
    in_top5 = real & (ahead < 5) & ~jnp.isnan(true[:, 0])
    return labels, log_probs.argmax(1), in_top5.sum(), -true.sum()
