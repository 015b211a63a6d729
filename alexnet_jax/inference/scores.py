"""From logits to probabilities, and from probabilities to accuracy. NumPy only."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from alexnet_jax.data.names import display_name
from alexnet_jax.model.layers import Network


def crops(views: np.ndarray, size: int, ten: bool = False) -> Iterator[np.ndarray]:
    """The centre of square views, rounded as torchvision does; with `ten`, the corners and all mirrors too."""
    end = views.shape[1] - size
    corners = [(0, 0), (0, end), (end, 0), (end, end)] if ten and end else []
    for top, left in [(round(end / 2),) * 2, *corners]:
        crop = views[:, top : top + size, left : left + size]
        yield from [crop, crop[:, :, ::-1]] if ten else [crop]


def probabilities(logits: np.ndarray, network: Network) -> np.ndarray:
    """Independent logistic units are scaled to sum to one."""
    if network.loss == "logistic":
        logits = -np.logaddexp(0, -logits)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def averaged_over_crops(
    logits: Callable[[np.ndarray], Any], network: Network, batches: Iterable[np.ndarray], ten: bool = False
) -> np.ndarray:
    """The probabilities of every view. Each batch is fetched while the device works on the next."""
    done, running = [], []
    for views in batches:
        running.append([logits(crop) for crop in crops(views, network.image_size, ten)])
        if len(running) > 1:
            done.append(_mean(running.pop(0), network))
    return np.concatenate(done + [_mean(last, network) for last in running])


def _mean(logits: list[Any], network: Network) -> np.ndarray:
    return np.mean([probabilities(np.asarray(each), network) for each in logits], 0)


def top_classes(chances: np.ndarray, count: int = 5) -> np.ndarray:
    return np.argsort(-chances, axis=1, kind="stable")[:, :count]


@dataclass(frozen=True)
class Scores:
    top1: float
    top5: float
    count: int
    loss: float
    mean_class_recall: float
    per_class: dict[str, float]  # of the classes that have images
    confusions: list[list[int]]  # [true class, predicted class, images], the right ones too
    unreadable: int
    classes: int

    def __str__(self) -> str:
        top5 = f", top-5 {self.top5:.2%}" if self.classes > 5 else ""
        return f"top-1 {self.top1:.2%}{top5} on {self.count:,} images ({self.unreadable} unreadable)"

    def by_class(self, most: int = 30) -> str:
        """Worst first."""
        rows = sorted(self.per_class.items(), key=lambda item: item[1])
        lines = [f"{accuracy:8.1%}  {display_name(name)}" for name, accuracy in rows[:most]]
        rest = [f"          and {len(rows) - most} better classes"] if len(rows) > most else []
        return "\n".join([*lines, *rest, f"{self.mean_class_recall:8.1%}  mean class recall"])


def score(chances: np.ndarray, labels: np.ndarray, classes: tuple[str, ...], unreadable: int) -> Scores:
    top = top_classes(chances)
    hits = top == labels[:, None]
    counts, right = np.bincount(labels), np.bincount(labels, hits[:, 0])
    per_class = {classes[i]: float(right[i] / counts[i]) for i in np.flatnonzero(counts)}
    return Scores(
        top1=float(hits[:, 0].mean()),
        top5=float(hits.any(1).mean()),
        count=len(labels),
        loss=float(-np.log(chances[np.arange(len(labels)), labels].clip(1e-30)).mean()),
        mean_class_recall=float(np.mean(list(per_class.values()))),
        per_class=per_class,
        confusions=np.column_stack(np.unique(np.stack([labels, top[:, 0]], 1), axis=0, return_counts=True)).tolist(),
        unreadable=unreadable,
        classes=len(classes),
    )
