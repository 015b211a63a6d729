import shlex
import shutil
import subprocess
import sys

import pytest

from alexnet_jax.cli.main import COMMANDS, run
from alexnet_jax.training import loop
from tests import smooth, tiny


def test_eval_predict_export_and_report_of_a_moved_run(alexnet, finished_run, photos, tmp_path):
    run_folder, exported = shutil.copytree(finished_run, tmp_path / "moved"), tmp_path / "model.safetensors"
    scores = alexnet("eval", run_folder, "--data", photos, "--ten-crop", "--json")
    assert (scores["top1"], scores["count"], scores["unreadable"]) == (1, 15, 0)
    alexnet("export", run_folder, exported)
    assert "exists" in alexnet("export", run_folder, exported, status=1)
    (tmp_path / "empty.jpg").touch()
    answers = alexnet("predict", exported, photos / "val", tmp_path / "empty.jpg", "--json")
    assert len(answers) == 15 and all(row["top"][0]["label"] == row["file"].split("/")[-2] for row in answers)
    assert "empty.jpg" in alexnet("predict", exported, tmp_path / "empty.jpg", status=1)
    (run_folder / "report.html").unlink()
    alexnet("report", run_folder)
    assert "green" in (run_folder / "report.html").read_text()


def test_prepare(alexnet, photos):
    summary = alexnet("prepare", "--input.split-seed", 3, photos, "--config", tiny.__file__, "--json")
    assert summary["classes"] == list(tiny.COLOURS)
    assert (summary["splits"], summary["skipped"]) == ({"train": 36, "val": 15}, 0)


def test_the_suggested_eval_scores_only_held_out_images(alexnet, photos, tmp_path):
    said = alexnet("train", "--config", tiny.__file__, "--data", photos / "train", "--out", tmp_path, "--steps", 2)
    suggested = shlex.split(next(line for line in said.splitlines() if " eval " in line))
    assert alexnet(*suggested[1:], "--json")["count"] == 3
    assert "Left out 33 images" in alexnet("eval", tmp_path, "--data", photos / "train")


def test_plan_needs_neither_data_nor_devices(alexnet):
    plans = alexnet("plan", "--config", "imagenet_8gpu", "--devices", 8, "--precision", "float32", "--json")
    sent = {(plan["layout"], plan["model"]): round(plan["bytes_sent_per_device"] / 1e6) for plan in plans}
    assert (sent["replicated", 1], sent["column", 8], sent["row", 8]) == (428, 120, 91)
    assert "--batch-size 1020" in alexnet("plan", "--config", "imagenet_8gpu", "--devices", 6)
    slow, fast = (
        alexnet("plan", "--config", "imagenet_8gpu", "--devices", 64, "--network-gbytes", rate, "--json")[0]
        for rate in (0.1, 100)
    )
    assert slow["predicted_seconds"] > 10 * fast["predicted_seconds"]


def test_plan_says_whether_the_images_fit_and_what_streaming_allows(alexnet):
    eight, one = (alexnet("plan", "--config", "imagenet_fast", "--devices", n, "--json")[0] for n in (8, 1))
    assert (eight["input_place"], one["input_place"]) == ("device", "host")
    assert eight["resident_bytes_per_device"] == pytest.approx(42e9, rel=0.05)
    assert one["streamed_images_per_second"]["jpeg"] == pytest.approx(20_000, rel=0.05)
    assert "do not fit" in alexnet("plan", "--config", "imagenet_fast", "--devices", 1)


def test_plan_compares_a_users_layout_with_the_others_by_its_own_bytes(alexnet, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from alexnet_jax.config import Config, Mesh\nfrom alexnet_jax.parallel.layouts import ByRow\n"
        "class Mine(ByRow): pass\ndef get_config(): return Config(batch_size=1024, mesh=Mesh(Mine, model=8))"
    )
    plans = {
        (p["layout"], p["model"]): p
        for p in alexnet("plan", "--config", tmp_path / "mine.py", "--devices", 8, "--json")
    }
    assert [key for key, plan in plans.items() if plan["pinned"]] == [("Mine", 8)]
    mine, row, column = (plans[name, 8]["bytes_sent_per_device"] for name in ("Mine", "row", "column"))
    assert mine == pytest.approx(row, rel=0.01) and mine < 0.8 * column


@pytest.mark.slow
def test_plan_measures(alexnet):
    flags = "--config", smooth.__file__, "--devices", 2, "--fake-devices", 2, "--measure"
    assert alexnet("plan", *flags).count("measured") == 5


@pytest.mark.slow
def test_a_users_study_shares_and_resumes_its_runs(alexnet, photos, tmp_path, no_report, monkeypatch):
    def write_study(arguments):
        (tmp_path / "mine.py").write_text(
            "from alexnet_jax.training.studies import Study\n"
            "none = {'learning_rate': 1e-12, 'name': 'too long for a folder' * 20, 'callbacks': (lambda row: None,)}\n"
            f"study = Study('Rates', 'Some rate is needed.', {arguments})"
        )

    programs, compiling = [], loop.compiling
    monkeypatch.setattr(loop, "compiling", lambda step: programs.append(step.lower().as_text()) or compiling(step))
    flags = tmp_path / "mine.py", "--config", smooth.__file__, "--data", photos, "--out", tmp_path

    write_study("{'usual': {}, 'the same': {}}")
    said = alexnet("study", *flags, "--quick")
    assert "smoke test" in said and "Some rate" not in said and "One seed" not in said
    assert {path.name for path in tmp_path.iterdir()} == {"mine.py", "quick"}

    write_study("{'none': none, 'usual': {}}, rates=(1e6, 1)")
    said = alexnet("study", *flags, "--seeds", 2)
    assert said.index("An estimate: about") < said.index("96 steps left in 8 run(s)") < said.index("seed 0")
    assert "| usual, rate × 1e+06 (2 of 2 diverged) | – |" in said
    assert "| usual, rate × 1 | none, rate × 1" in said  # compared at its better rate
    assert len(programs) == 9 and len(set(programs)) == 1  # neither the seed nor the rate is compiled in

    write_study("{'none': none, 'usual': {}}")
    said = alexnet("study", *flags, "--seeds", 1)
    assert said.count("is finished") == 2 and "One seed" in said and (tmp_path / "mine.png").exists()
    assert "Leave out --stop-at" in alexnet("study", *flags, "--stop-at", 2, status=1)
    (tmp_path / "mine.md").write_text("My notes")
    assert "mine.md was not written by a study" in alexnet("study", *flags, status=1)
    assert (tmp_path / "mine.md").read_text() == "My notes"


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--config nope", "one of: ablation, caltech256"),
        ("--config quickstart --data /no/such/folder", "/no/such/folder"),
        ("--config quickstart --mesh.layot row", "Did you mean --mesh.layout?"),
        ("--config quickstart --model.variant vgg", "invalid choice 'vgg'"),
        ("--config quickstart --steps many", "--steps"),
        ("--config quickstart --steps 0", "--steps is 0, but must be more than 0"),
        ("--config quickstart --learning-rate nan", "--learning-rate is nan"),
        ("--config quickstart --fake-devices 4 --batch-size 30", "--batch-size 28 or 32"),
        ("--config quickstart --fake-devices 2 --mesh.model 4", "--fake-devices"),
        ("--config quickstart --stages.0.first-layer conv9", "one of: head, conv1"),
        ("--config quickstart --input.resize 8 --input.crop resized", "--input.resize 8 is less than"),
        ("--config quickstart --init missing.pth", "missing.pth"),
        ("--config quickstart --schedule.kind steps", "would never cut the rate. Add --schedule.milestones"),
        (
            "--config quickstart --schedule.kind constant --schedule.milestones 0.5",
            "--schedule.milestones would have no",
        ),
        ("--config finetune --data shapes --input.normalize mean", "--init brings its own preprocessing"),
        ("--config quickstart --steps 5 --epochs 2", "--epochs would have no effect"),
        ("--config quickstart --model.filters 8 8", "2 numbers, for 5 convolutions"),
        ("--config quickstart --stages.0.image-size 16", "Add --model.average-to 4"),
        ("--config imagenet_8gpu", "needs --data"),
        ("--config imagenet_8gpu --data synthetic --fake-devices 2", "needs 8 devices"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(alexnet, tmp_path, flags, message):
    said = alexnet("train", *flags.split(), "--out", tmp_path / "run", "--pack-dir", tmp_path / "packs", status=1)
    assert message in said and said.count("\n") == 1 and not list(tmp_path.iterdir())


def test_a_broken_config_file_is_named_with_its_line(alexnet, tmp_path):
    (tmp_path / "mine.py").write_text("from alexnet_jax import Config\ndef get_config():\n    return Config(epocs=3)")
    assert "mine.py, line 3: TypeError" in alexnet("train", "--config", tmp_path / "mine.py", status=1)


def test_help_does_not_import_jax():
    script = "import sys; from alexnet_jax.cli.main import run\ntry: run(['--help'])\nfinally: print(*sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(name in out for name in COMMANDS) and not {"jax", "numpy"} & set(out.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run([name, "--help"])
    assert f"usage: alexnet {name}" in capsys.readouterr().out
