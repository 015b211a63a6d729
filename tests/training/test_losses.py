"""Equal class shares: the loss against NumPy's, and what it does to a rare class."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from alexnet_jax import AlexNet, AverageTo, Conv, UserError, fit, load
from alexnet_jax.config import Augment, Config, changed, load_config, refuse_idle_fields
from alexnet_jax.training.losses import ADJUSTMENT, cross_entropy, logit_offsets


@pytest.mark.parametrize("counts", [[100] * 10, [7] * 257, [3, 0, 3]])
def test_classes_of_one_size_get_the_plain_loss(counts):
    assert logit_offsets(counts) is None


def test_the_loss_is_that_of_probabilities_weighted_by_the_classes_sizes():
    logits, labels, counts = np.random.default_rng(0).normal(size=(4, 3)), np.array([0, 1, 2, 2]), np.array([90, 9, 1])
    odds = np.exp(logits) * counts**ADJUSTMENT
    got = cross_entropy(np.float32(logits), {"label": labels}, offsets=logit_offsets(counts))
    np.testing.assert_allclose(got, -np.log(odds[np.arange(4), labels] / odds.sum(1)), atol=1e-5)


def test_with_smoothing_the_best_logits_still_put_the_label_first_and_the_others_level():
    offsets, label = logit_offsets([10_000, 100, 1]), {"label": np.array([0])}
    shares = np.exp(log_softmax(offsets))
    best = np.log(np.float32([[0.9 / shares[0] + 0.1, 0.1, 0.1]]))
    slope = jax.grad(lambda logits: cross_entropy(logits, label, smoothing=0.1, offsets=offsets).sum())(best)
    np.testing.assert_allclose(slope, 0, atol=1e-5)


def test_a_rare_class_that_overlaps_a_common_one_is_learnt_only_with_equal_shares(tmp_path, no_report):
    def greys(labels):
        levels = np.random.default_rng(len(labels)).normal(110 + 30 * labels, 20).clip(0, 255)
        return np.uint8(levels)[:, None, None, None] * np.ones((4, 4, 3), np.uint8)

    labels, fresh, recalls = np.repeat([0, 1], [190, 10]), np.repeat([0, 1], 200), {}
    model = AlexNet([Conv(2, 1), AverageTo(1)], classes=2, image_size=4)
    options = {"steps": 100, "batch_size": 100, "augment": Augment(flip=False), "fake_devices": 1}
    for shares in ("data", "equal"):
        run = fit(
            model, optax.adam(0.1), (greys(labels), labels), class_shares=shares, out=tmp_path / shares, **options
        )
        trained = load(run)
        x = np.float32((greys(fresh) / 255 - trained.preprocessing.mean) / trained.preprocessing.std)
        recalls[shares] = (trained.module.apply(trained.variables, x).argmax(1) == fresh).reshape(2, -1).mean(1)
    assert recalls["data"][1] < 0.4 and recalls["equal"][1] > 0.65 and recalls["equal"].mean() > 0.7


def test_a_users_loss_replaces_finetunes_equal_shares_and_cannot_be_asked_for_them():
    assert changed(load_config("finetune"), {"loss": cross_entropy}).class_shares == "data"
    with pytest.raises(UserError, match="--class-shares would have no effect, since the loss is your own"):
        refuse_idle_fields(Config(loss=cross_entropy, class_shares="equal"))
