import numpy as np
import pytest

from alexnet_jax.config import Config
from alexnet_jax.inference.scores import score_predictions
from alexnet_jax.training.progress import Progress
from alexnet_jax.training.step import State

LABELS = np.repeat([0, 1], [90, 10])
ALWAYS_THE_COMMON_CLASS = np.zeros(100, int)  # 90% of the images, and 50% as a mean over classes
BOTH_CLASSES = np.repeat([0, 1], [75, 25])  # 85%, and 92%


@pytest.mark.parametrize("class_shares, best_step", [("data", 1), ("equal", 2)])
def test_the_best_model_is_chosen_by_the_score_that_the_loss_aims_at(class_shares, best_step):
    progress = Progress.__new__(Progress)
    progress.job = type("Job", (), {"config": Config(class_shares=class_shares)})
    progress.state = State(0, {}, None, {})
    for progress.step, predicted in enumerate([ALWAYS_THE_COMMON_CLASS, BOTH_CLASSES], 1):
        progress.consider(score_predictions([(np.float32(np.eye(2)[predicted] - 1), LABELS)], "ab"), last=False)
    assert progress.best_step == best_step
