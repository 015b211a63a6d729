"""alexnet export: what it writes, says and refuses."""

import re

import pytest


@pytest.mark.parametrize(
    ("name", "files", "opens"),
    [("m.py", 2, "in PyTorch.*from m import"), ("m.onnx", 1, "onnxruntime"), ("m.safetensors", 1, "alexnet only")],
)
def test_an_export_says_what_opens_it_and_tells_nothing_of_the_data(
    alexnet, finished_run, tmp_path, name, files, opens
):
    assert re.search(opens, alexnet("export", finished_run, tmp_path / name))
    contents = [path.read_bytes() for path in tmp_path.iterdir()]
    assert len(contents) == files
    for private in (tmp_path.parent.name, finished_run.name, "mes photos", ".png"):
        assert not any(private.encode() in content for content in contents)


@pytest.mark.parametrize("there", ["m.py", "m.npz"])
def test_nothing_is_overwritten_without_force(alexnet, finished_run, tmp_path, there):
    (tmp_path / there).write_text("mine")
    assert f"{there} exists" in alexnet("export", finished_run, tmp_path / "m.py", status=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    alexnet("export", finished_run, tmp_path / "m.py", "--force")
    assert (tmp_path / there).read_bytes() != b"mine"


@pytest.mark.parametrize(
    ("name", "flags", "complaint"),
    [
        ("m.pth", (), "End it in"),
        ("nowhere/m.py", (), "Cannot write"),
        ("torch.py", (), "would hide"),
        ("m.safetensors", ("--precision", "int8"), "is for .onnx"),
    ],
)
def test_a_bad_destination_is_refused(alexnet, finished_run, tmp_path, name, flags, complaint):
    assert complaint in alexnet("export", finished_run, tmp_path / name, *flags, status=1)
    assert not list(tmp_path.iterdir())
