import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from alexnet_jax import UserError
from alexnet_jax.config import Input
from alexnet_jax.data.dataset import open_dataset
from alexnet_jax.inference.classifier import Classifier, load
from alexnet_jax.inference.evaluation import evaluate
from alexnet_jax.store.folder import RESULTS, SPLIT, write_json
from alexnet_jax.store.models import read_model
from alexnet_jax.store.seen import SEEN, is_complete, read_seen, write_seen
from alexnet_jax.weights.files import write_native
from tests.report.folders import SIDE, write_images, write_run
from tests.tiny import write_colours

CLASSES = list("abcdefgh")


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def run_on(data, folder, *, format_1=False, inherited_from=None, **options):
    """A finished run of random weights, and the names of the files that it held out."""
    write_run(folder, data, scores={}, **options)
    dataset = open_dataset(str(data), Input(val_fraction=options.get("val_fraction")), resize=SIDE)
    write_json(folder / SPLIT, dataset.record())
    if not format_1:
        write_seen(folder, {name: split.digests for name, split in dataset.splits.items()}, inherited_from)
    return dataset.record()["held_out"].get("val")


@pytest.fixture
def flat(tmp_path):
    """Eight classes of eight images, without splits. A run holds out two of each."""
    return write_images(tmp_path / "data", CLASSES, photos=8) / "photos"


@pytest.mark.parametrize("batch_size, workers", [(1, 0), (16, 2), (128, None)])
def test_every_image_counts_once_and_as_predict_has_it(model, hard, batch_size, workers):
    files = sorted(hard.rglob("*.png"))
    right = [top[0]["label"] == path.parent.name for top, path in zip(model.predict(files), files, strict=True)]
    scores = evaluate(model, hard, batch_size=batch_size, workers=workers).scores
    assert (scores.count, scores.top1) == (101, np.mean(right)) and 0.1 < scores.top1 < 0.9


def test_images_in_memory_score_as_their_files_do(model, hard):
    files = sorted(hard.rglob("*.png"))
    arrays = np.stack([Image.open(path) for path in files]), [model.classes.index(path.parent.name) for path in files]
    in_memory, on_disk = evaluate(model, arrays), evaluate(model, hard)
    assert in_memory.scores == on_disk.scores
    assert on_disk.training_images_known and not in_memory.training_images_known  # it trained on files


def test_an_heir_knows_no_more_than_the_weights_that_it_started_from(flat, tmp_path):
    for name, init, known in [("a", "torchvision", True), ("b", "export.pth", False), ("c", tmp_path / "b", False)]:
        run_on(flat, tmp_path / name, inherited_from=init)
        assert is_complete(read_seen(tmp_path / name), in_memory=False) == known


def test_labels_are_matched_by_name(model, photos, tmp_path, capsys):
    data = shutil.copytree(photos / "val", tmp_path / "data")
    shutil.move(data / "green", tmp_path)
    (data / "green").mkdir()  # an empty folder between blue and red
    result = evaluate(model, data).to_json()
    assert (result["top1"], result["counts"]) == (1, {"blue": 5, "green": 0, "red": 5})
    assert (result["not_scored"], result["unknown_classes"]) == (["green"], {})
    (tmp_path / "green").replace(data / "green")
    (data / "blue").rename(data / "yellow")
    result = evaluate(model, data)
    assert (result.scores.count, result.scores.top1, result.unknown_classes) == (10, 1, {"yellow": 5})
    assert "yellow" in capsys.readouterr().err and "top-5" not in str(result)


def test_an_ensemble_averages_probabilities_by_class_name(finished_run, model, hard):
    trained = read_model(finished_run)
    other = Classifier(replace(trained, classes=("green", "red", "blue")))
    files = sorted(hard.rglob("*.png"))
    chances = softmax(model.logits(files).astype(float))
    labels = [model.classes.index(path.parent.name) for path in files]
    expected = -np.log(((chances + chances[:, [2, 0, 1]]) / 2)[np.arange(101), labels]).mean()
    assert evaluate([model, other], hard).scores.loss == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UserError, match="same classes"):
        evaluate([model, Classifier(replace(trained, classes=("a", "b", "c")))], hard)


def test_made_up_names_are_never_matched_against_folders(alexnet, finished_run, tmp_path):
    write_native(replace(read_model(finished_run), classes=()), bare := tmp_path / "bare.safetensors")
    write_colours(tmp_path / "data", 5, colours={"2": (40, 40, 200), "0": (40, 200, 40), "1": (200, 40, 40)})
    assert "--classes FILE" in alexnet("eval", bare, "--data", tmp_path / "data", status=1)
    (tmp_path / "names.txt").write_text("2\n0\n1\n")
    result = alexnet("eval", bare, "--data", tmp_path / "data", "--classes", tmp_path / "names.txt", "--json")
    assert (result["top1"], result["training_images_known"]) == (1, False)


def test_only_what_a_run_held_out_of_its_folder_is_scored(alexnet, flat, tmp_path):
    held_out = run_on(flat, run := tmp_path / "run", val_fraction=0.25)
    logits = load(run).logits([flat / name for name in held_out])
    ranks = (logits > logits[np.arange(16), [CLASSES.index(name[0]) for name in held_out], None]).sum(1)
    assert np.mean(ranks < 1) < np.mean(ranks < 5) < 1
    for model, flags in [(run, ()), (run, ("--split", "val")), (run / "model.safetensors", ())]:
        result = alexnet("eval", model, "--data", flat, *flags, "--json")
        assert (result["count"], result["top1"], result["top5"]) == (16, np.mean(ranks < 1), np.mean(ranks < 5))
        assert result["trained_on_left_out"] == (0 if flags else 48) and result["chosen_on"] is None
    for flags, count in [(("--include-trained",), 64), (("--split", "train"), 48)]:
        result = alexnet("eval", run, "--data", flat, *flags, "--batch-size", 16, "--json")
        assert (result["count"], result["trained_on_scored"], result["trained_on_left_out"]) == (count, 48, 0)
    assert "no test split" in alexnet("eval", run, "--data", flat, "--split", "test", status=1)

    write_json(run / RESULTS, {"step": 20, "scores": {}, "chosen_on": "val"})
    assert "chosen on these images" in alexnet("eval", run, "--data", flat)
    fresh = write_images(tmp_path / "fresh", CLASSES, unused=8, val=2)
    assert evaluate(run, fresh / "val").chosen_on is None


def test_training_images_are_known_when_moved_renamed_copied_or_relabelled(flat, tmp_path):
    held_out = run_on(flat, run := tmp_path / "run", val_fraction=0.25)
    trained_on = [path for path in sorted(flat.glob("*/*")) if str(path.relative_to(flat)) not in held_out]
    for number, path in enumerate([*trained_on, *trained_on[:3]]):
        (folder := tmp_path / "elsewhere" / "val" / CLASSES[number % 8]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"IMG_{number}.bmp")
    with pytest.raises(UserError, match=r"trained on all 51 .* --include-trained"):
        evaluate(run, tmp_path / "elsewhere")
    shutil.copy(flat / held_out[0], folder)
    shutil.rmtree(flat)
    result = evaluate(run, tmp_path / "elsewhere", batch_size=16)
    assert (result.scores.count, result.trained_on_left_out) == (1, 51)


def test_an_ensemble_and_an_heir_count_every_runs_images(flat, tmp_path):
    def part(name, numbers):
        return shutil.copytree(flat, tmp_path / name, ignore=lambda _, files: [f for f in files if f[0] in numbers])

    run_on(part("0 to 3", "4567"), tmp_path / "first", val_fraction=0.0, format_1=True)
    run_on(later := part("2 to 5", "0167"), tmp_path / "second", val_fraction=0.0)
    run_on(later, tmp_path / "heir", val_fraction=0.0, inherited_from=tmp_path / "first")
    assert evaluate(tmp_path / "second", flat, batch_size=16).scores.count == 32
    assert evaluate([tmp_path / "second", tmp_path / "first"], flat).scores.count == 16
    shutil.rmtree(tmp_path / "first")
    write_seen(tmp_path / "heir", {"train": []}, tmp_path / "first")  # as a resume would
    assert evaluate(tmp_path / "heir", flat).scores.count == 16


@pytest.mark.parametrize("change", ["none", "moved", "moved and edited"])
def test_a_run_of_format_1_is_known_by_its_data_or_its_names(flat, tmp_path, monkeypatch, change):
    held_out = run_on(flat, run := tmp_path / "run", val_fraction=0.25, format_1=True)
    if "moved" in change:
        flat = flat.rename(tmp_path / "moved")
        monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "empty cache"))
    if "edited" in change:
        (flat / held_out[0]).unlink()
    result = evaluate(run, flat, split="val")
    assert result.scores.count == 16 - ("edited" in change) and result.training_images_known
    assert evaluate(run, flat).trained_on_left_out == 48


def test_a_damaged_record_is_named(flat, tmp_path):
    run_on(flat, run := tmp_path / "run")
    (run / SEEN).write_bytes((run / SEEN).read_bytes()[:-40])
    with pytest.raises(UserError, match=r"seen\.npz is damaged"):
        read_seen(run)


def test_a_real_run_leaves_out_its_training_images(alexnet, finished_run, photos):
    assert "trained on all 36" in alexnet("eval", finished_run, "--data", photos / "train", status=1)


def test_the_source_flags_choose_the_labels(alexnet, finished_run, photos, tmp_path):
    rows = ["image,colour,other"]
    for path in sorted((photos / "val").glob("*/*")):
        shutil.copy(path, tmp_path / f"{len(rows)}.png")
        rows.append(f"{len(rows)}.png,{path.parent.name},{'red' if path.parent.name == 'blue' else 'blue'}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    results = [
        alexnet("eval", finished_run, "--data", tmp_path, "--input.label-column", column, "--json")
        for column in ("colour", "other")
    ]
    assert [result["top1"] for result in results] == [1, 0]
