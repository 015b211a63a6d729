import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import alexnet_jax
from alexnet_jax import UserError
from alexnet_jax.config import Input
from alexnet_jax.data.dataset import open_dataset, open_evaluation
from alexnet_jax.inference.classifier import Classifier
from alexnet_jax.inference.evaluation import evaluate
from alexnet_jax.inference.scores import crops, probabilities, score
from alexnet_jax.store.models import read_model
from tests.tiny import COLOURS, write_colours


@pytest.fixture(scope="module")
def model(finished_run):
    return alexnet_jax.load(finished_run)


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    """101 noisy greys, on which a model is often wrong."""
    folder = tmp_path_factory.mktemp("hard")
    write_colours(folder, 34, colours=dict.fromkeys(COLOURS, 90), noise=120)
    (folder / "red" / "0.png").unlink()
    return folder


def test_paths_pictures_and_arrays_give_the_same_answer(model, photos):
    path = photos / "val" / "green" / "0.png"
    array = np.array(Image.open(path))
    logits = model.logits([path, str(path), Image.open(path), array])
    np.testing.assert_allclose(logits, model.logits(array).repeat(4, 0), atol=1e-5)
    np.testing.assert_allclose(logits, model.logits(np.stack([array] * 4)), atol=1e-5)
    head = model.weights.params["fc8"]
    np.testing.assert_allclose(model.features(path) @ head["kernel"] + head["bias"], logits[:1], atol=1e-5)
    (top,) = model.predict(path)
    assert top[0]["label"] == "green" and sum(entry["probability"] for entry in top) == pytest.approx(1)
    assert model.logits([]).shape == (0, 3)


def test_a_model_keeps_the_weights_that_it_was_given(finished_run, photos):
    trained, path = read_model(finished_run), photos / "val" / "red" / "0.png"
    model = Classifier(trained)
    expected = model.logits(path)
    with pytest.raises(ValueError, match="read-only"):
        trained.params["fc8"]["kernel"][:] = 0
    np.testing.assert_equal(model.logits(path), expected)


@pytest.mark.parametrize("batch_size, workers", [(1, 0), (16, 2), (12, 3), (128, None)])
def test_every_image_counts_once_and_as_predict_has_it(model, hard, batch_size, workers):
    files = sorted(hard.rglob("*.png"))
    right = [top[0]["label"] == path.parent.name for top, path in zip(model.predict(files), files, strict=True)]
    scores, _ = evaluate([model], str(hard), batch_size=batch_size, workers=workers)
    assert (scores.count, scores.top1) == (101, np.mean(right)) and 0.1 < scores.top1 < 0.9


def test_labels_are_matched_by_name(model, photos, tmp_path, capsys):
    data = shutil.copytree(photos / "val", tmp_path / "data")
    shutil.move(data / "green", tmp_path)
    (data / "green").mkdir()  # an empty folder between blue and red
    scores, unknown = evaluate([model], str(data))
    assert (scores.count, scores.top1, unknown) == (10, 1, {})
    (tmp_path / "green").replace(data / "green")
    (data / "blue").rename(data / "yellow")
    scores, unknown = evaluate([model], str(data))
    assert (scores.count, scores.top1, unknown) == (10, 1, {"yellow": 5}) and "yellow" in capsys.readouterr().err
    assert "top-5" not in str(scores)


def test_a_sideways_photo_is_upright_in_training_evaluation_and_prediction(model, tmp_path):
    upright, exif = Image.new("RGB", (24, 16), "red"), Image.Exif()
    upright.paste("blue", (0, 0, 12, 8))
    exif[274] = 6
    for name in ("blue", "red"):
        (tmp_path / name).mkdir()
    upright.save(plain := tmp_path / "blue/a.png")
    upright.rotate(90, expand=True).save(sideways := tmp_path / "red/b.png", exif=exif)
    np.testing.assert_equal(model.logits(sideways), model.logits(plain))
    training = open_dataset(str(tmp_path), Input(val_fraction=0), resize=10).splits["train"]
    for split in (training, open_evaluation(str(tmp_path), resize=10)[1]):
        np.testing.assert_equal(split.stored(1), split.stored(0))


def test_an_ensemble_averages_probabilities_by_class_name(finished_run, model, hard):
    trained = read_model(finished_run)
    other = Classifier(replace(trained, classes=trained.classes[::-1]))
    files = sorted(hard.rglob("*.png"))
    chances = probabilities(model.logits(files), model.network)
    labels = [model.classes.index(path.parent.name) for path in files]
    expected = -np.log(((chances + chances[:, ::-1]) / 2)[np.arange(101), labels]).mean()
    assert evaluate([model, other], str(hard))[0].loss == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UserError, match="same classes"):
        evaluate([model, Classifier(replace(trained, classes=("a", "b", "c")))], str(hard))


def test_ten_crops_are_the_corners_the_centre_and_their_mirrors():
    views = np.arange(16).reshape(1, 4, 4, 1)
    assert sorted(crop[0, 0, 0, 0] for crop in crops(views, 2, ten=True)) == [0, 1, 2, 3, 5, 6, 8, 9, 10, 11]


def test_scores_by_hand():
    chances = np.array([[6, 5, 4, 3, 2, 1], [6, 5, 4, 3, 2, 1], [1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1]]) / 21
    scores = score(chances, np.array([0, 0, 0, 4]), tuple("abcdef"), 0)
    assert (scores.top1, scores.top5, scores.per_class) == (0.5, 0.75, {"a": 2 / 3, "e": 0})
    assert scores.mean_class_recall == 1 / 3 and scores.confusions == [[0, 0, 2], [0, 5, 1], [4, 0, 1]]
