import csv
import io
import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from alexnet_jax import UserError
from alexnet_jax.config import Input, Preprocessing
from alexnet_jax.data.dataset import open_dataset, open_evaluation
from alexnet_jax.inference.classifier import Classifier
from alexnet_jax.inference.explanation import heat_picture
from alexnet_jax.model.layers import Conv, Dense, Network, Pool, ReLU
from alexnet_jax.model.trained import Trained
from alexnet_jax.store.models import read_model

GRAD_CAM = """
import numpy as np, torch
from torch.nn.functional import conv2d, max_pool2d, relu

given = {name: torch.tensor(x) for name, x in np.load("given.npz").items()}
x = (given["images"][:, 1:15, 1:15].permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
for name in ("conv1", "conv2"):
    x = relu(conv2d(x, given[f"{name}.kernel"].permute(3, 2, 0, 1), given[f"{name}.bias"], padding=1))
maps = x.requires_grad_()
x = max_pool2d(maps, 3, 2).permute(0, 2, 3, 1).flatten(1)
logits = relu(x @ given["fc6.kernel"] + given["fc6.bias"]) @ given["fc8.kernel"] + given["fc8.bias"]
logits.max(1).values.sum().backward()
np.save("heat.npy", relu((maps.grad.mean((2, 3), keepdim=True) * maps).sum(1)).detach())
"""


def test_every_kind_of_picture_gives_the_same_answer(model, photos):
    path = photos / "val" / "green" / "0.png"
    array = np.array(Image.open(path))
    expected = model.logits(array)
    Image.open(path).save(just_written := io.BytesIO(), "png")
    with path.open("rb") as file:
        kinds = [path, str(path), Image.open(path), array, path.read_bytes(), file, file, just_written]
        np.testing.assert_allclose(model.logits(iter(kinds)), expected.repeat(8, 0), atol=1e-5)
        for kind in kinds:
            np.testing.assert_equal(model.logits(kind), expected)
    np.testing.assert_allclose(model.logits(np.stack([array] * 8)), expected.repeat(8, 0), atol=1e-5)
    (top,) = model.predict(path)
    assert top[0]["label"] == "green" and sum(entry["probability"] for entry in top) == pytest.approx(1)
    assert model.logits([]).shape == (0, 3) and model.features([]).shape == (0, 16)


def test_a_folder_stands_for_its_pictures(model, photos):
    files = sorted((photos / "val").rglob("*.png"))
    np.testing.assert_equal(model.logits(photos / "val"), model.logits(files))
    assert [answer.picture for answer in model.answers([str(photos / "val")])] == files


def test_the_module_and_its_variables_give_the_same_logits(model, photos):
    path = photos / "val" / "green" / "0.png"
    x = (np.array(Image.open(path))[1:9, 2:10] / 255 - model.preprocessing.mean) / model.preprocessing.std
    logits, head = model.logits(path), model.variables["params"]["fc8"]
    np.testing.assert_allclose(jax.jit(model.module.apply)(model.variables, x[None]), logits, atol=1e-4)
    np.testing.assert_allclose(model.features(path) @ head["kernel"] + head["bias"], logits, atol=1e-5)


def test_mistakes_get_one_line(model, photos):
    path = photos / "val" / "red" / "0.png"
    with path.open() as text, pytest.raises(UserError, match='mode "rb"'):
        model.predict(text)
    for call, message in [
        (lambda: model.layer("conv9", path), "no layer conv9"),
        (lambda: model.grad_cam(path, layer="fc8"), "no feature maps"),
        (lambda: model.predict(path, top=0), "at least 1"),
        (lambda: model.predict([path, b"not a picture"]), "Cannot read"),
        (lambda: model.predict(3), "not int"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_a_model_keeps_the_weights_that_it_was_given(finished_run, photos):
    trained, path = read_model(finished_run), photos / "val" / "red" / "0.png"
    model = Classifier(trained)
    expected = model.logits(path)
    with pytest.raises(ValueError, match="read-only"):
        trained.params["fc8"]["kernel"][:] = 0
    np.testing.assert_equal(model.logits(path), expected)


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


@pytest.mark.torch
def test_grad_cam_is_pytorchs(run_torch, tmp_path):
    network = Network((Conv(6, 3), ReLU(), Conv(8, 3), ReLU(), Pool(3, 2)), (Dense(16), ReLU(), Dense(4)), 14)
    random = np.random.default_rng(0)
    params = {
        node.name: {name: random.normal(0.02, 0.2, shape).astype(np.float32) for name, shape in node.parameters.items()}
        for node in network.nodes
        if node.parameters
    }
    images = random.integers(0, 256, (4, 16, 16, 3), np.uint8)
    flat = {f"{layer}.{name}": x for layer, arrays in params.items() for name, x in arrays.items()}
    np.savez(tmp_path / "given.npz", images=images, **flat)
    run_torch(GRAD_CAM, tmp_path)
    expected = np.load(tmp_path / "heat.npy")
    model = Classifier(Trained(network, params, {}, (), Preprocessing(16, 14, (0.5,) * 3, (0.25,) * 3)))
    assert expected.max() > 0.01
    np.testing.assert_allclose(model.grad_cam(images), expected, atol=1e-4 * expected.max())


def test_an_explanation_is_hot_where_the_heat_is():
    heat = np.zeros((4, 4))
    heat[0, 3] = 0.001
    pixels = np.asarray(heat_picture(np.full((10, 10, 3), 100, np.uint8), 8, heat), int)
    assert pixels.shape == (224, 448, 3) and (pixels[:, :224] == 100).all()
    np.testing.assert_allclose([pixels[0, -1], pixels[-1, 224]], [[177, 177, 50], [50, 50, 114]], atol=1)
    assert heat_picture(np.zeros((8, 8, 3), np.uint8), 8, 0 * heat).size == (448, 224)


def test_predict_writes_a_table_features_and_explanations(alexnet, finished_run, model, photos, tmp_path, capsys):
    data, features = shutil.copytree(photos / "val", tmp_path / "data"), tmp_path / "features.npz"
    files = sorted(data.rglob("*.png"))
    (data / "blue" / "00.png").touch()
    flags = "--top", 2, "--features", features, "--explain", tmp_path / "why"
    for _ in range(2):  # its own files are replaced
        rows = alexnet("predict", finished_run, data, *flags, "--json")
    assert [(row["file"], len(row["top"]), row["top"][0]["class"]) for row in rows] == [
        (str(path), 2, path.parent.name) for path in files
    ]
    with np.load(features) as saved:
        assert saved["files"].tolist() == list(map(str, files))
        np.testing.assert_allclose(saved["features"], model.features(files), atol=1e-5)
    assert sorted(map(str, (tmp_path / "why").iterdir())) == [row["explanation"] for row in rows]
    expected = heat_picture(np.array(Image.open(files[7]))[:, 1:11], 8, model.grad_cam(files)[7])
    np.testing.assert_allclose(np.array(Image.open(rows[7]["explanation"]), int), expected, atol=2)

    np.savez(features, mine=[1])
    assert "left as it is" in alexnet("predict", finished_run, data, "--features", features, status=1)
    assert "not allowed with" in alexnet("predict", finished_run, data, "--csv", "--json", status=1)


def test_names_forge_neither_rows_nor_formulas(alexnet, finished_run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text('=cmd|"/c calc"!A1\n@SUM(1;2)\n\uff0b1,2\n')
    shutil.copy(photos / "val" / "blue" / "0.png", name := "=1+1\nforged.png: red 100%.png")
    table = alexnet("predict", finished_run, name, "--classes", "names.txt", "--csv").splitlines()
    heading, row = csv.reader(table[:2], quoting=csv.QUOTE_NONNUMERIC)
    assert heading == ["file", "label", "probability", "label_2", "probability_2", "label_3", "probability_3"]
    assert row[:2] == [r"'=1+1\nforged.png: red 100%.png", '\'=cmd|"/c calc"!A1']
    assert {row[3], row[5]} == {"'@SUM(1;2)", "'\uff0b1,2"} and sum(row[2::2]) == pytest.approx(1, abs=1e-5)
    assert len(alexnet("predict", finished_run, name).splitlines()) == 1
    assert json.dumps(name) in json.dumps(alexnet("predict", finished_run, name, "--json"))


def test_unnamed_outputs_are_shown_as_numbers(finished_run, photos):
    model = Classifier(replace(read_model(finished_run), classes=()))
    assert not model.named and model.predict(photos / "val" / "red" / "0.png")[0][0]["label"] == "2"
