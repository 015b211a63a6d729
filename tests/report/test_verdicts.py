import numpy as np
import pytest
from scipy import stats

from alexnet_jax.report.verdicts import Arm, figures, verdicts


def arm(top1, epochs=(), scored=5000, seeds=None):
    zeros = [0.0] * len(top1)
    return Arm(seeds or len(top1), list(top1), zeros, list(epochs), list(epochs), zeros, scored, row_epochs=0.1)


def cells(a, b):
    """Of `a` against `b`: accuracy, and speed."""
    return verdicts({"a": a, "b": b}, [("a", "b")])[2].strip("| ").split(" | ")[2:]


def test_seeds_that_agree_do_not_hide_the_test_sets_noise():
    assert cells(arm([86.7] * 3), arm([85.9] * 3))[0] == "+0.8 ± 1.4: within the noise"
    assert cells(arm([80.5] * 3), arm([85.9] * 3))[0] == "-5.4 ± 1.5: lower"
    assert "within the noise" in cells(arm([100] * 3, scored=1), arm([0] * 3, scored=1))[0]


def test_with_endless_images_the_interval_is_students():
    a, b = [71.0, 75.0, 76.0], [60.0, 61.0, 65.0]
    low, high = stats.ttest_ind(a, b).confidence_interval()
    assert cells(arm(a, scored=10**12), arm(b, scored=10**12))[0] == f"+12.0 ± {(high - low) / 2:.1f}: higher"


@pytest.mark.parametrize(("seeds", "deviation", "scored"), [(2, 3, 50_000), (3, 0.3, 5000), (3, 2, 500), (5, 0, 100)])
def test_equal_arms_seldom_get_a_verdict(seeds, deviation, scored):
    random = np.random.default_rng(0)

    def drawn():
        return arm(random.normal(100 * random.binomial(scored, 0.8) / scored, deviation, seeds).tolist(), scored=scored)

    wrong = sum("within the noise" not in cells(drawn(), drawn())[0] for _ in range(500))
    assert wrong <= stats.binom.ppf(0.999, 500, 0.05)


def test_speed_is_known_only_to_a_row_of_the_log():
    assert cells(arm([80] * 2, [4.5] * 2), arm([80] * 2, [4.6] * 2))[1] == "-0.1 ± 0.1: within the noise"
    assert cells(arm([80] * 2, [4.5] * 2), arm([80] * 2, [8.0] * 2))[1] == "-3.5 ± 0.1: sooner"


def test_no_verdict_rests_on_one_seed_or_on_the_seeds_that_did_well():
    assert "no verdict" in "".join(verdicts({"a": arm([90]), "b": arm([10])}, [("a", "b")]))
    lucky = arm([90, 90], [1, 1], seeds=3)
    assert cells(lucky, arm([10] * 3, [9] * 3)) == ["–", "–"]
    assert figures({"a|b": lucky})[2].startswith(r"| a\|b (1 of 3 diverged) | 90.0 ± 0.0 (2 of 3) |")
    assert arm([10] * 3, [9] * 3).slowness < lucky.slowness
