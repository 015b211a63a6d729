import json
import weakref

import jax
import numpy as np
import pytest

from alexnet_jax.config import Model, Preprocessing
from alexnet_jax.inference.forward import Forward
from alexnet_jax.inference.results import read_results
from alexnet_jax.inference.scores import Scores, log_probabilities, score_predictions
from alexnet_jax.model.module import AlexNet, weight_shapes
from alexnet_jax.model.variants import build_network
from alexnet_jax.parallel.layouts import Column
from alexnet_jax.parallel.sharded import Sharded, make_mesh
from tests.report.folders import write_run

SMALL = {"filters": (4,) * 5, "kernels": (3, 1, 1, 1, 1), "units": 8, "image_size": 8, "batch_norm": False}


def test_scores_by_hand():
    chances = np.array([[6, 5, 4, 3, 2, 1], [6, 5, 4, 3, 2, 1], [1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1]]) / 21
    labels = np.array([0, 0, 0, 4])
    scores = score_predictions([(np.log(chances), labels), (np.full((4, 6), np.nan), np.full(4, -1))], "abcdef")
    assert (scores.top1, scores.top5, scores.count, scores.per_class) == (0.5, 0.75, 4, {"a": 2 / 3, "e": 0})
    assert scores.mean_class_recall == 1 / 3 and scores.confusions == [[0, 0, 2], [0, 5, 1], [4, 0, 1]]
    assert scores.loss == pytest.approx(-np.log(np.array([6, 6, 1, 2]) / 21).mean())
    assert [" ".join(line.split()) for line in scores.by_class()] == [
        "0.0% 1 image e",
        "66.7% 3 images a",
        *(f"not scored 0 images {name}" for name in "bcdf"),
        "33.3% 4 images mean class recall, over 2 of 6 classes",
    ]


@pytest.mark.parametrize("value, top5", [(-1.0, 0.5), (np.nan, 0)])
def test_a_model_without_an_opinion_is_not_always_right(value, top5):
    scores = score_predictions([(np.full((4, 6), value), np.array([0, 4, 5, 5]))], "abcdef")
    assert (scores.top1, scores.top5) == (0.25, top5)


def test_no_batch_is_kept():
    given = []

    def batches():
        for _ in range(20):
            assert sum(batch() is not None for batch in given) <= 2
            given.append(weakref.ref(chances := jax.device_put(np.zeros((4, 6), np.float32))))
            yield chances, np.arange(4)

    assert score_predictions(batches(), "abcdef").count == 80


def test_logistic_units_are_scaled_to_sum_to_one():
    logits = np.array([[0.0, 2, -1]])
    sigmoid = 1 / (1 + np.exp(-logits))
    network = build_network(Model("small", loss="logistic", **SMALL), 3)
    np.testing.assert_allclose(np.exp(log_probabilities(logits, network)), sigmoid / sigmoid.sum())


def test_one_crop_and_ten_on_a_mesh_share_a_program_and_score_as_numpy_does():
    network, random = build_network(Model("small", **SMALL), 12), np.random.default_rng(0)
    weights = jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype(np.float32), weight_shapes(network))
    views, labels = random.integers(0, 256, (16, 11, 11, 3), np.uint8), random.integers(0, 12, 16)
    labels[13:] = -1
    places = [(2, 2), (0, 0), (0, 3), (3, 0), (3, 3)]  # torchvision rounds 1.5 to 2
    cut = np.stack([views[:, top : top + 8, left : left + 8] for top, left in places])
    x = (np.concatenate([cut, cut[:, :, :, ::-1]]).reshape(160, 8, 8, 3) / 255 - 0.5) / 0.25
    odds = np.exp(np.array(jax.jit(AlexNet(network).apply)(weights.variables, x), float)).reshape(10, 16, 12)
    chances = (odds / odds.sum(2, keepdims=True))[:, :13]

    sharded = Sharded(network, layout := Column(2, 2), make_mesh(jax.devices()[:4], layout))
    forward = Forward(sharded, Preprocessing(11, 8, (0.5,) * 3, (0.25,) * 3))
    placed = jax.device_put(weights, sharded.shardings(weights))
    batches = [jax.device_put((views[i : i + 8], labels[i : i + 8]), sharded.on(sharded.batch)) for i in (0, 8)]
    for ten_crop, expected in ((False, chances[0]), (True, chances.mean(0))):
        scores = score_predictions(
            ((forward(placed, views, ten_crop), labels) for views, labels in batches), "abcdefghijkl"
        )
        ranks = (expected > expected[np.arange(13), labels[:13], None]).sum(1)
        assert (scores.count, scores.top1, scores.top5) == (13, np.mean(ranks < 1), np.mean(ranks < 5))
        assert scores.loss == pytest.approx(-np.log(expected[np.arange(13), labels[:13]]).mean(), rel=1e-4)
        assert scores.top1 < scores.top5 < 1
    assert forward._one_crop._cache_size() == 1


@pytest.mark.parametrize("step, chosen_on", [(30, None), (20, "val")])
def test_results_of_format_1_gain_their_counts_and_what_chose_the_model(tmp_path, step, chosen_on):
    old = {"top1": 0.6, "top5": 1.0, "count": 5, "loss": 1.0, "mean_class_recall": 0.5, "unreadable": 0}
    old |= {"per_class": {"0": 1.0, "2": 0.0}, "confusions": [[0, 0, 3], [2, 0, 2]], "classes": 1000}
    (write_run(tmp_path, "synthetic") / "results.json").write_text(json.dumps({"step": step, "scores": {"val": old}}))
    results = read_results(tmp_path)
    scores = Scores(**results["scores"]["val"])
    assert [scores.counts[name] for name in "012"] == [3, 0, 2] and len(scores.not_scored) == 998
    assert results["chosen_on"] == chosen_on
