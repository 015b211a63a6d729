"""The command, given runs, packs and files that are damaged, hostile, too new or someone else's."""

import json
import pickle
import re
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import alexnet_jax
from alexnet_jax.inference.results import read_results
from alexnet_jax.store.checkpoints import open_checkpoints
from alexnet_jax.store.folder import checkpoint_steps, read_record
from alexnet_jax.store.metrics import read_metrics
from tests import tiny
from tests.damage import EDITS, damaged, result_or_one_line, seeded
from tests.data import miniatures as mini
from tests.tiny import COLOURS, assert_same_run


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(alexnet, photos, tmp_path):
    (tmp_path / "wild.py").write_text(
        "from dataclasses import replace\nfrom alexnet_jax.config import Stage\nfrom tests.tiny import TINY\n"
        "def get_config():\n    return replace(TINY, stages=(Stage(), Stage(rate=1e9)))"
    )
    said = alexnet("train", "--config", tmp_path / "wild.py", "--data", photos, "--out", tmp_path, status=1)
    assert re.search(r"(loss is \S+ at|not finite after) step 2\d.*another --out", said)
    assert checkpoint_steps(tmp_path)[0] == 20
    assert np.isfinite(alexnet_jax.load(tmp_path).logits(next(photos.rglob("*.png")))).all()


@pytest.mark.parametrize("damage", ["flip", "truncate", "note", "digit"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train_command, finished_run, tmp_path, damage):
    train_command(tmp_path, "--stop-at", 25)
    change, files = {
        "flip": (lambda content: bytes(byte ^ 1 for byte in content), "weights/**/d/*"),
        "truncate": (lambda content: content[: len(content) // 2], "weights/**/d/*"),
        "note": (lambda content: content[: len(content) // 2], "note/metadata"),
        "digit": (lambda content: content.replace(b'"step": 25', b'"step": 24'), "note/metadata"),
    }[damage]
    for path in (tmp_path / "checkpoints/25").glob(files):
        path.write_bytes(change(path.read_bytes()))
    said = train_command(tmp_path)
    assert "Checkpoint 25" in said and "Resuming at step 20" in said
    assert_same_run(tmp_path, finished_run)
    assert len(list(tmp_path.glob("damaged-25-*"))) == 1


def test_a_damaged_checkpoint_leaves_the_one_before_to_predict_with(alexnet, train_command, photos, tmp_path):
    train_command(tmp_path, "--stop-at", 15)
    shutil.rmtree(tmp_path / "checkpoints/15/note")
    said = alexnet("predict", tmp_path, photos / "val/red/0.png")
    assert "Checkpoint 15" in said and all(name in said for name in COLOURS)


def test_a_pack_damaged_under_a_run_stops_it_and_the_run_resumes_on_a_new_one(
    train_command, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "empty"))  # or the other tests' pack would stand in
    run, packs = tmp_path / "run", ("--pack-dir", tmp_path / "packs")
    train_command(run, *packs, "--stop-at", 10)
    (records,) = tmp_path.glob("packs/*/train.records")
    records.write_bytes(bytes(9) + records.read_bytes()[9:])
    assert f"The pack {records.parent} is damaged" in train_command(run, *packs, status=1)
    assert checkpoint_steps(run) == [10]
    records.unlink()
    assert "made again" in train_command(run, *packs)
    assert_same_run(run, finished_run)


@pytest.mark.parametrize("name", ["config.json", "report.html"])
def test_other_peoples_files_are_left_alone(train_command, tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert name in train_command(tmp_path, status=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_newer_formats_are_refused_by_name(alexnet, finished_run, photos, tmp_path):
    def raise_format(path, key):
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: 9}))

    run = shutil.copytree(finished_run, tmp_path / "run")
    raise_format(run / "config.json", "run_format")
    assert "run format 9" in alexnet("predict", run, photos, status=1)
    flags = "--config", tiny.__file__, "--pack-dir", tmp_path / "packs"
    pack = Path(alexnet("prepare", photos, *flags, "--json")["pack"])
    raise_format(pack / "pack.json", "format")
    newer = pack.rename(pack.with_name(pack.name + "2"))  # a later release gives its packs other names
    assert "has format 9" in alexnet("prepare", newer, *flags, status=1)
    assert alexnet("prepare", photos, *flags, "--json")["pack"] == str(pack)


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "results.json", "note"])
def test_a_runs_readers_give_a_result_or_one_line(finished_run, photos, tmp_path, name):
    run = shutil.copytree(finished_run, tmp_path / "run")
    with open_checkpoints(run, writing=False) as checkpoints:
        progress = checkpoints.counters(40)
    path = run / ("checkpoints/40/note/metadata" if name == "note" else name)
    content = path.read_bytes()
    read = {
        "config.json": lambda: read_record(run),
        "metrics.jsonl": lambda: read_metrics(run),
        "results.json": lambda: read_results(run),
        "note": lambda: checkpoints.counters(40),
    }[name]
    text_edits = st.lists(st.tuples(st.floats(0, 1), st.just(1), st.sampled_from([b"x", b"0", b"[]"])), max_size=2)

    @seeded
    @given(EDITS | text_edits)
    def check(edits):
        path.write_bytes(damaged(content, edits))
        if (result := result_or_one_line(read)) and name == "note":
            assert result.items() >= progress.items()

    check()


CAPPED = """
import json, resource, sys, time
from alexnet_jax.cli.main import run

commands = json.loads(sys.argv[1])
assert [run(command) for command in commands[:2]] == [0, 0]  # sound input, so that every library has started
resource.setrlimit(resource.RLIMIT_AS, (int(open("/proc/self/statm").read().split()[0]) * 4096 + 2**28,) * 2)
start = time.process_time()
assert all(run(command) == 1 for command in commands[2:]) and time.process_time() - start < 5
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_hostile_files_are_refused_quickly_under_a_memory_cap(finished_run, photos, tmp_path):
    png, tensors = (
        mini.picture("red"),
        json.dumps({"a": {"dtype": "F32", "shape": [2**36], "data_offsets": [0, 2**38]}}),
    )
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    files = {
        "escapes.tar": mini.tarred(mini.classes(1) | {"../outside.png": png}),
        "escapes.zip": mini.zipped(mini.classes(1) | {"../outside.png": png}),
        "cifar/data_batch_1": pickle.dumps(Path.touch),
        "code.pth": pickle.dumps(Path.touch),
        "huge.safetensors": struct.pack("<Q", len(tensors)) + tensors.encode(),
        "huge.png": png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    }
    picture, inside = photos / "val/red/0.png", mini.write(tmp_path / "inside", files)
    commands = [
        ["predict", finished_run, picture],
        *(["prepare", data, "--config", tiny.__file__] for data in (photos, "escapes.tar", "escapes.zip", "cifar")),
        *(["predict", model, picture] for model in ("code.pth", "huge.safetensors")),
        ["predict", finished_run, "huge.png"],
    ]
    script = [sys.executable, "-c", CAPPED, json.dumps(commands, default=str)]
    done = subprocess.run(script, cwd=inside, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    causes = {"leaves its folder": 2, "could run code": 2, "damaged or cut short": 1, "300,000,000 pixels": 1}
    assert {cause: done.stderr.count(cause) for cause in causes} == causes
    assert list(tmp_path.iterdir()) == [inside]
