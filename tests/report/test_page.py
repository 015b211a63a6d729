import base64
import html
import io
import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from alexnet_jax.config import Input, Model, Stage
from alexnet_jax.data.dataset import open_dataset
from alexnet_jax.data.memory import in_memory_split
from alexnet_jax.errors import UserError
from alexnet_jax.inference.checking import check
from alexnet_jax.inference.classifier import load
from alexnet_jax.inference.scores import Scores, score_predictions
from alexnet_jax.model.variants import build_network
from alexnet_jax.report import probe
from alexnet_jax.report.curves import draw
from alexnet_jax.report.page import write_report
from alexnet_jax.report.run import read_runs
from alexnet_jax.store.folder import RESULTS, read_record, write_json, write_record
from tests.report.folders import SIDE, write_images, write_run

CLASSES = ["$x^$", "<script>", "猫"]  # sorted


def report(*folders, data=None):
    return write_report(folders, data, self_contained=True).read_text("utf-8")


def section(page, name):
    return re.search(f'<section id="{name}">(.*?)</section>', page, re.DOTALL)[1]


def text(markup):
    return " ".join(html.unescape(re.sub("<style.*?</style>|<.*?>", " ", markup, flags=re.DOTALL)).split())


def table(markup):
    """The rows below the heading."""
    rows = re.findall("<tr>(.*?)</tr>", markup, re.DOTALL)[1:]
    return [[text(cell) for cell in re.findall("<t[dh].*?</t[dh]>", row, re.DOTALL)] for row in rows]


def files(markup):
    return [html.unescape(name) for name in re.findall('alt="(.*?)"', markup)]


def images(markup):
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(x)))) for x in re.findall('base64,(.*?)"', markup)]


def plant(params):
    """Three filters of conv2 and five units of fc7 never fire, and the rest of those layers always do."""
    for layer, dead, lift in (("conv2", 3, 50), ("fc7", 5, 1000)):
        params[layer]["bias"][:] = lift
        params[layer]["bias"][:dead] = -1e4
    params["fc8"]["kernel"] *= 0.001
    params["conv1"]["kernel"][..., 0] = [2, 0, -2]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data"), CLASSES, train=30, val=24)


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    return write_run(tmp_path_factory.mktemp("run"), data)


@pytest.fixture(scope="module")
def page(run):
    return report(run)


@pytest.fixture(scope="module")
def oracle(run, data):
    """Each file's probabilities and features, by way of the public classifier."""
    names = sorted(str(path.relative_to(data)) for path in data.glob("*/*/*"))
    model, paths = load(run), [data / name for name in names]
    odds = np.exp(model.logits(paths))
    chances = odds / odds.sum(1, keepdims=True)
    return dict(zip(names, chances, strict=True)), dict(zip(names, model.features(paths), strict=True))


def label(file):
    return CLASSES.index(file.split("/")[1])


def test_names_stay_text_and_nothing_is_fetched(page):
    assert "<script" not in page and "&<b>" not in page
    assert [row[0] for row in table(section(page, "confusions"))] == CLASSES
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.*?)"', page))


def test_an_unfinished_run_of_three_classes_gives_its_latest_top1_alone(page):
    assert "Not finished: at step 20 of 30" in text(page)
    assert "50.0% top-1, val, step 20" in text(page)
    assert "top-5" not in text(page).lower()
    assert page.count("<svg") == 4


def test_cards_show_their_files_and_probabilities(page, data, oracle):
    cards = re.findall("<figure>.*?</figure>", section(page, "examples"), re.DOTALL)
    assert len(cards) == 12
    for card in cards:
        [file], [pixels] = files(card), images(card)
        chances = oracle[0][file]
        np.testing.assert_array_equal(pixels, Image.open(data / file))
        ranked = [f"{CLASSES[i]} {chances[i]:.0%}" for i in np.argsort(-chances)]
        assert file.startswith("val/") and text(card) == " ".join([CLASSES[label(file)], *ranked])


def test_mistakes_are_the_surest_wrong_answers(page, oracle):
    wrong = {file: p.max() for file, p in oracle[0].items() if "val/" in file and p.argmax() != label(file)}
    assert files(section(page, "mistakes")) == sorted(wrong, key=wrong.get, reverse=True)[:12]
    assert "all 72 val images" in text(section(page, "mistakes"))


def test_neighbours_are_the_nearest_training_images(page, oracle):
    rows, features = np.reshape(files(section(page, "neighbours")), (5, 7)).tolist(), oracle[1]
    for query, *found in rows:
        distance = {f: np.linalg.norm(x - features[query]) for f, x in features.items() if "train/" in f}
        assert query.startswith("val/") and found == sorted(distance, key=distance.get)[:6]


def test_confusions_of_an_unfinished_run_are_counted(page, oracle):
    counts = Counter((label(file), p.argmax()) for file, p in oracle[0].items() if "val/" in file)
    shown = [[int(cell or 0) for cell in row[1:4]] for row in table(section(page, "confusions"))]
    assert shown == [[counts[true, predicted] for predicted in range(3)] for true in range(3)]


def test_planted_dead_units_and_filter(tmp_path, data):
    page = report(write_run(tmp_path, data, edit=plant))
    rows = {row[0]: row[1:] for row in table(section(page, "dead"))}
    assert rows["conv2"] == ["8", "3", "37.5%", "62.5%"]
    assert rows["fc7"][:2] == ["16", "5"]
    assert "none of 162 images" in text(section(page, "dead"))
    assert (images(section(page, "filters"))[0] == [255, 128, 0]).all()


def test_saturated_tanh_units_under_a_head_with_no_fc7(tmp_path):
    def saturate(params):
        params["conv3"]["bias"][:2] = [50, -50]

    data = write_images(tmp_path / "data", ["a", "b\udcff"], train=10)
    options = {"val_fraction": 0.3, "activation": "tanh", "head": "linear", "units": None}
    page = report(write_run(tmp_path / "run", data, edit=saturate, **options))
    assert [row[2] for row in table(section(page, "dead"))] == ["0", "0", "2", "0", "0"]
    assert "in the trunk's features" in text(section(page, "neighbours"))
    assert "all 6 val images" in text(section(page, "confusions"))
    assert [row[0] for row in table(section(page, "confusions"))] == ["a", r"b\udcff"]


def test_many_classes_give_pairs_from_the_results_and_neighbours_from_few_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "MOST_IMAGES", 128)
    data = write_images(tmp_path / "data", [f"c{i:02}" for i in range(25)], train=8, val=4)
    counted = [[0, 0, 90], [0, 7, 10], [3, 3, 20], [3, 1, 30]]
    scores = {
        "val": vars(
            Scores(0.25, 0.75, 150, 1.0, 0.5, {"c00": 0.9, "c03": 0.4}, counted, 0, 25, {"c00": 100, "c03": 50})
        )
    }
    page = report(write_run(tmp_path / "run", data, scores=scores))
    assert table(section(page, "confusions")) == [["c03", "c01", "30", "60.0%"], ["c00", "c07", "10", "10.0%"]]
    assert "c00 90% of 100 c01 not scored" in text(section(page, "confusions"))
    assert "75.0% top-5, val, 150 images" in text(page)
    assert "64 of the 100 val images" in text(section(page, "mistakes"))
    assert "64 of the 200, in 8 classes" in text(section(page, "neighbours"))


def test_no_held_out_images(tmp_path):
    data = write_images(tmp_path / "data", CLASSES, train=2)
    page = report(write_run(tmp_path / "run", data, val_fraction=0.0, top1s=(), scores={}))
    assert page.count("<svg") == 3
    assert "holds no images out" in section(page, "mistakes")
    assert "none of 6 images" in text(section(page, "dead"))


def test_synthetic(tmp_path):
    page = report(write_run(tmp_path, "synthetic", top1s=(), scores={}))
    assert "1,000 classes" in text(page) and "--data" not in page
    assert len(images(page)) == 8


def test_a_run_with_no_checkpoint_has_its_curves(tmp_path, data):
    (write_run(tmp_path, data) / "model.safetensors").unlink()
    page = report(tmp_path)
    assert page.count("<svg") == 4 and "no checkpoint yet" in page


def test_moved_data(tmp_path, monkeypatch):
    data = write_images(tmp_path / "data", CLASSES, train=2, val=2)
    run = write_run(tmp_path / "run", data)
    moved = data.rename(tmp_path / "moved")
    monkeypatch.setenv("ALEXNET_CACHE", str(cache := tmp_path / "cache"))
    assert "pass --data" in text(section(report(run), "examples"))

    full = section(report(run, data=str(moved)), "examples")
    assert len(images(full)) == 6
    shutil.rmtree(cache)
    assert section(report(run), "examples") == full

    retrained = write_run(tmp_path / "retrained", moved, edit=plant)
    shutil.copy(retrained / "model.safetensors", run)
    shutil.rmtree(cache)
    assert "pass --data" in text(section(report(run), "examples"))


def test_other_data_is_refused(tmp_path, run):
    with pytest.raises(UserError, match="other images"):
        report(run, data=str(write_images(tmp_path, CLASSES, train=2, val=2)))


def test_someone_elses_page_is_left_alone(tmp_path):
    (write_run(tmp_path, "synthetic") / "report.html").write_text("mine")
    with pytest.raises(UserError, match="not written by alexnet"):
        report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_several_runs_are_compared(tmp_path):
    first = write_run(tmp_path / "relu" / "0", "synthetic")
    second = write_run(tmp_path / "tanh" / "0", "synthetic", activation="tanh", top1s=(0.125,))
    curves = section(report(first, second), "curves")
    assert [(row[0], row[3], row[5], row[7]) for row in table(curves)] == [
        ("relu/ 0", "50.0%", "150", "model.activation relu"),
        ("tanh/ 0", "12.5%", "150", "model.activation tanh"),
    ]
    second_colour = re.findall('class="line" style="color: (.*?)"', curves)[1]
    assert all(f"stroke: {second_colour}" in svg for svg in curves.split("<svg")[1:])
    assert not (second / "report.html").exists()


def test_the_page_is_safe_to_send_and_its_photos_lie_beside_it(alexnet, tmp_path, data, page):
    places = {"out": str(tmp_path), "pack_dir": "secret-packs", "init": "secret.pth", "name": "/home/secret"}
    run = write_run(tmp_path / "run", data, config=places)
    other = write_run(tmp_path / "secret" / "run", "synthetic")
    (run / "private").mkdir(0o700)
    for name in ("0123456789abcdef.png", "mine.png"):
        (run / "private" / name).touch()
    alexnet("report", run, other)
    shared, whole = ((run / name).read_text("utf-8") for name in ("report.html", "private/report.html"))
    for secret in ("secret", "bmp", str(data.parent), data.name):
        assert secret in whole and secret not in shared
    assert len(images(shared)) == len(images(section(shared, "filters"))) == 8
    beside = re.findall('src="(private/.*?)"', shared)
    np.testing.assert_equal([np.asarray(Image.open(run / name)) for name in beside], images(page)[8:])
    assert {f"private/{path.name}" for path in (run / "private").glob("*.png")} == {*beside, "private/mine.png"}
    assert not any((run / name).stat().st_mode & 0o077 for name in (*beside, "private/report.html"))
    alexnet("report", run, other, "--self-contained")
    assert (run / "report.html").read_text("utf-8") == whole


def test_photos_that_are_kept_from_a_page_of_format_1_become_private(tmp_path, monkeypatch):
    data = write_images(tmp_path / "data", CLASSES, train=2, val=2)
    report(run := write_run(tmp_path / "run", data))  # such a page held its photos
    shutil.rmtree(run / "private")
    shutil.rmtree(data)
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "empty cache"))
    shared = write_report([run]).read_text("utf-8")
    assert "bmp" not in shared and section(shared, "examples").count('src="private/') == 6
    assert not (run / "private").stat().st_mode & 0o077


def test_a_fine_tuning_report_shows_the_suspects_of_check(tmp_path, data, run, page):
    tuned = write_run(tmp_path, data, edit=plant, config={"init": str(run)})
    expected = [photo.file for photo, _ in check(data, run).suspects]
    assert files(section(report(tuned), "suspects")) == expected[:24] and len(expected) > 24
    assert 'id="suspects"' not in page


@pytest.mark.parametrize("logged", [True, False], ids=["stages logged", "format 1"])
def test_speeds_and_curves_are_each_stages_own(tmp_path, logged):
    run = write_run(tmp_path, "synthetic", config={"stages": (Stage(share=4), Stage(share=1))})
    rows = [{"step": s, "loss": 1, "images_per_second": 4000, "seconds": s / 1000} for s in range(1, 25)]
    rows += [{"step": s, "loss": 1, "images_per_second": 2, "seconds": 2 * (s - 24)} for s in range(25, 31)]
    rows = [row | {"epoch": row["step"]} | ({"stage": int(row["step"] > 24)} if logged else {}) for row in rows]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    page = report(run)
    assert "2 images a second, median of stage 2" in text(page) and "Learning rate" not in page
    assert table(section(page, "curves")) == [["1", "24", "4,000", "0:00:00"], ["2", "6", "2", "0:00:12"]]
    axes = Figure().subplots()
    draw(axes, [[read_runs([run])[0].log]], ["images_per_second"])
    assert [set(line.get_ydata()) for line in axes.lines] == [{4000}, {2}] and axes.get_yscale() == "log"


def test_a_score_that_chose_the_model_says_so_and_no_class_vanishes(tmp_path, data):
    scores = vars(score_predictions([(np.log([[0.8, 0.1, 0.1]] * 4), np.array([0, 0, 0, 2]))], CLASSES))
    results = {"step": 20, "scores": {"val": scores, "test": scores}, "chosen_on": "val"}
    write_json(write_run(tmp_path, data) / RESULTS, results)
    page = report(tmp_path)
    assert "val, 4 images * 75.0% top-1, test, 4 images 150" in text(page) and "* The model was chosen" in text(page)
    assert [row[4:] for row in table(section(page, "confusions"))] == [["3", "100%"], ["0", "not scored"], ["1", "0%"]]


def test_validation_images_that_were_given_apart_are_not_replaced_by_the_datas_own(tmp_path, data):
    other = in_memory_split((np.zeros((1, SIDE, SIDE, 3), np.uint8), [0]), resize=SIDE, classes=3)
    given = open_dataset(str(data), Input(), resize=SIDE).with_validation(other)
    run = write_run(tmp_path / "run", data)
    write_record(run, replace(read_record(run), fingerprint=given.fingerprint))
    assert "holds no images out" in section(report(run), "examples")
    full = section(report(run, data=given), "examples")
    assert images(full) and section(report(run), "examples") == full


def test_a_run_on_images_in_memory_needs_no_data(tmp_path):
    page = report(write_run(tmp_path, "synthetic", config={"data": None}))
    assert "came from a program" in page and "--data" not in page


def test_larger_networks_get_smaller_samples():
    assert [probe.affordable(build_network(Model(name), 10)) for name in ("owt", "small")] == [256, 768]


def test_open_data_gives_the_same_page(run, data, page):
    assert report(run, data=open_dataset(str(data), Input(), resize=SIDE)) == page


def test_the_mesh_of_a_finished_run_is_shown(tmp_path):
    results = {"step": 30, "scores": {}, "mesh": {"layout": "row", "data": 2, "model": 4}}
    write_json(write_run(tmp_path, "synthetic") / RESULTS, results)
    assert "row , on a mesh of data 2 × model 4" in text(section(report(tmp_path), "layout"))


def test_a_fine_tunings_headline_is_the_mean_over_classes_with_its_interval(data, run, tmp_path):
    labels, predicted = np.repeat([0, 1, 2], [40, 10, 10]), np.repeat([0, 1, 2], [50, 5, 5])
    scores = {"val": vars(score_predictions([(np.float32(np.eye(3)[predicted] - 1), labels)], CLASSES))}
    page = report(write_run(tmp_path, data, scores=scores, config={"init": str(run)}))
    # Recalls of 1, 0 and a half, and Wilson's interval for 9 / (1/40 + 2/10) = 40 images.
    assert "50.0% mean over classes, val, 95% interval 35.2% to 64.8% 75.0% top-1" in text(page)
