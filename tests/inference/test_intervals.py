"""The interval of a mean over classes, against SciPy's and against simulated classifiers."""

import numpy as np
import pytest
from scipy.stats import binomtest

from alexnet_jax.inference.intervals import mean_over_classes
from alexnet_jax.inference.scores import Scores


def scores(right, counts):
    recalls = {str(i): r / n for i, (r, n) in enumerate(zip(right, counts, strict=True)) if n}
    mean, sizes = np.mean(list(recalls.values())), {str(i): n for i, n in enumerate(counts)}
    return Scores(sum(right) / sum(counts), 1, sum(counts), 0, mean, recalls, [], 0, len(counts), sizes)


@pytest.mark.parametrize("right", [(7, 7, 7), (0, 0, 0), (6, 2, 5)])
def test_with_equal_classes_it_is_wilsons_interval(right):
    got = mean_over_classes({"val": scores(right, (7, 7, 7))})
    assert (got.low, got.high) == pytest.approx(binomtest(sum(right), 21).proportion_ci(method="wilson"), abs=1e-4)


@pytest.mark.parametrize(
    "counts, recalls",
    [
        ((118, 81, 54, 14, 4), (0.9, 0.85, 0.8, 0.7, 0.5)),
        ((118, 81, 54, 14, 4), (0.8,) * 5),
        ((2,) * 100, (0.9,) * 100),
    ],
)
def test_it_covers_the_true_mean_about_95_times_in_100(counts, recalls):
    draws = np.random.default_rng(0).binomial(counts, recalls, (500, len(counts))).tolist()
    found = [mean_over_classes({"val": scores(right, counts)}) for right in draws]
    assert 0.92 < np.mean([each.low <= np.mean(recalls) <= each.high for each in found]) < 0.995


def test_cross_validation_reaches_five_points_higher_and_no_lower():
    val, folds = (mean_over_classes({name: scores((5, 2), (9, 4))}) for name in ("val", "cross-validation"))
    assert (folds.mean, folds.low, folds.high) == pytest.approx((val.mean, val.low, val.high + 0.05))


def test_it_rests_on_the_scores_that_have_most_classes_and_then_most_precision():
    lacking, few, more = scores((90, 90, 0), (99, 99, 0)), scores((90, 90, 1), (99, 99, 1)), scores((4,) * 3, (5,) * 3)
    assert mean_over_classes({"lacking": lacking, "few": few}).source == "few"
    assert mean_over_classes({"few": few, "more": more, "lacking": lacking}).source == "more"
    assert mean_over_classes({}) is None
