import sys
from pathlib import Path

import pytest


@pytest.fixture
def speed(monkeypatch, tmp_path):
    """The script, with a copy of the page, and with made-up measurements."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import speed
    import tables

    (page := tmp_path / "performance.md").write_text((tables.DOCS / page.name).read_text())
    monkeypatch.setattr(tables, "DOCS", tmp_path)
    monkeypatch.setattr(speed, "ENVIRONMENT", {})
    monkeypatch.setenv("TORCH_PYTHON", "python")
    contenders = {"ours": lambda: [600.0], "tuned": lambda: [100.0], "compiled": lambda: [200.0]}
    monkeypatch.setattr(speed.Bench, "training", lambda *_, **__: contenders)

    def write(machine, *arguments):
        monkeypatch.setattr(speed, "machine", lambda **_: machine)
        monkeypatch.setattr(speed, "usable_gpus", lambda: "--gpu" in arguments)
        monkeypatch.setattr(sys, "argv", ["speed.py", *arguments, "--write"])
        speed.main()
        table = "GPU" if "--gpu" in arguments else "CPU"
        return page.read_text().partition(f"<!-- {table} table -->")[2].partition(f"<!-- end of {table}")[0]

    return write


def test_timings_of_generated_pictures_are_never_written(speed, tmp_path):
    table = speed("Here", "paper", "files")
    assert "`paper`" in table and "`files`" not in table
    assert "`files`" in speed("Here", "files", "--photos", str(tmp_path))


def test_a_table_holds_only_rows_that_were_timed_as_its_caption_says(speed):
    speed("One machine", "small")
    both = speed("One machine", "paper")
    assert both.index("`paper`") < both.index("`small`") and "| 200 (200–200) compiled | **3.00** | 100 tuned |" in both
    on_gpu = speed("A GPU", "--gpu", "owt")
    assert "`owt-128`" in on_gpu and "`owt-1024`" in on_gpu and "`paper`" not in on_gpu
    assert speed("One machine", "paper") == both
    other = speed("Another", "caffe")
    assert "`caffe`" in other and "`paper`" not in other and "One machine" not in other
