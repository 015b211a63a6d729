"""How far to trust a mean over classes, in which a class of four images counts as much as one of a hundred."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from alexnet_jax.inference.scores import Scores

CROSS_VALIDATION = "cross-validation"
Z = 1.96  # standard errors each way, for 95%
FOLD_SHORTFALL = 0.05  # how far cross-validation falls below new images' score, as measured in docs/transfer.md


@dataclass(frozen=True)
class MeanOverClasses:
    """The accuracy to expect on new images if every class is as common, and its 95% interval."""

    mean: float
    low: float
    high: float
    source: str  # a split's name, or CROSS_VALIDATION

    @property
    def interval(self) -> str:
        return f"95% interval {self.low:.1%} to {self.high:.1%}"


def effective_count(scores: Scores) -> float:
    """How many images, in classes of one size, would give as precise a mean (Kish's effective sample size)."""
    counts = [count for count in scores.counts.values() if count]
    return round(len(counts) ** 2 / sum(1 / count for count in counts), 6)  # so that equal classes give their total


def scores_by_source(results: Mapping[str, Any]) -> dict[str, Scores]:
    """What a run's results say about new images. Validation may have chosen the model, so test images replace it."""
    split = "test" if "test" in results["scores"] else "val"
    found = {split: results["scores"].get(split), CROSS_VALIDATION: results.get("cross_validation")}
    return {source: Scores(**fields) for source, fields in found.items() if fields and fields["per_class"]}


def mean_over_classes(candidates: Mapping[str, Scores]) -> MeanOverClasses | None:
    """From the scores that cover the most classes, and of those the most precise.

    The interval is Wilson's, which keeps a width where a few images are all right or all wrong.
    Cross-validation trains on fewer images than the run does, so its interval reaches higher.
    """
    if not candidates:
        return None
    source = max(candidates, key=lambda name: (len(candidates[name].per_class), effective_count(candidates[name])))
    mean, count = candidates[source].mean_class_recall, effective_count(candidates[source])
    middle = (count * mean + Z**2 / 2) / (count + Z**2)
    half_width = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
    high = middle + half_width + FOLD_SHORTFALL * (source == CROSS_VALIDATION)
    return MeanOverClasses(mean, max(middle - half_width, 0.0), min(high, 1.0), source)
