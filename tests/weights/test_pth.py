"""The .pth reader, on two checkpoints that PyTorch wrote (saved/make.py) and on spoilt copies of them."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alexnet_jax.errors import UserError
from alexnet_jax.weights.files import read_weights
from alexnet_jax.weights.pth import read_pth

SAVED = Path(__file__).parent / "saved"
containers = pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])


@containers
def test_tensors_of_every_type_and_stride_are_found_among_a_checkpoints_extras(name):
    entries, base = read_pth(SAVED / name), np.arange(24).reshape(2, 3, 4)
    tensors = {key.removeprefix("model."): x for key, x in entries.items() if isinstance(x, np.ndarray)}
    expected = dict.fromkeys(("plain", "half", "bfloat", "parameter"), base)
    np.testing.assert_equal(tensors, expected | {"view": base.transpose(2, 0, 1)[1:, :, ::2], "count": 7})
    assert [tensors[key].dtype.name for key in expected] == ["float32", "float16", "bfloat16", "float64"]


@containers
def test_a_file_that_would_start_a_program_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes((SAVED / name).read_bytes().replace(b"argparse\nNamespace", b"subprocess\ngetcall"))
    with pytest.raises(UserError, match=rf"{name}: it asks for 'subprocess.getcall'.*state_dict"):
        read_weights(tmp_path / name)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((2, 3, 4), (2**62, 4, 1)), ((2, 3, 4), (-12, 4, 1)), ((2, 3, 5), (12, 4, 1))],
)
def test_a_tensor_cannot_reach_past_its_storage(tmp_path, shape, strides):
    with pytest.raises(UserError, match="damaged") as caught:
        read_reshaped(tmp_path / "a.pth", shape, strides)
    assert "larger than its storage" in str(caught.value.__cause__)


@pytest.mark.parametrize(("shape", "strides"), [((2**30, 2**30, 4), (0, 0, 1)), ((200, 0, 4), (4, 4, 1))])
def test_an_expanded_or_empty_tensor_is_passed_over(tmp_path, shape, strides):
    assert read_reshaped(tmp_path / "a.pth", shape, strides)["model.plain"] is None


def read_reshaped(path, shape, strides):
    data = (SAVED / "legacy.pth").read_bytes()
    for old, new in (((2, 3, 4), shape), ((12, 4, 1), strides)):
        data = data.replace(*(pickle.dumps(numbers, 2)[2:-3] for numbers in (old, new)), 1)
    path.write_bytes(data)
    return read_pth(path)


def test_a_compressed_archive_is_never_inflated(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(10**6))
    with pytest.raises(UserError, match="compressed archive"):
        read_weights(tmp_path / "a.pth")


def test_a_plain_pickle_is_not_taken_for_weights(tmp_path):
    (tmp_path / "a.pth").write_bytes(pickle.dumps({"features.0.weight": [1.0]}))
    with pytest.raises(UserError, match=r"torch\.save did not write"):
        read_weights(tmp_path / "a.pth")


@containers
def test_a_file_cut_short_is_refused(tmp_path, name):
    data = (SAVED / name).read_bytes()
    for length in range(len(data) - 1, 1, -97):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(UserError, match="cut short"):
            read_weights(tmp_path / name)


@containers
@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.randoms(use_true_random=True), st.binary(min_size=1, max_size=4))
def test_damage_is_only_ever_a_user_error(tmp_path_factory, name, random, junk):
    data, path = (SAVED / name).read_bytes(), tmp_path_factory.getbasetemp() / name
    at = random.randrange(len(data))
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    with pytest.raises(UserError, match=name):  # even undamaged, these are not an AlexNet's tensors
        read_weights(path)


def test_only_what_torch_saved_gets_stand_ins(tmp_path):
    (tmp_path / "a.pth").write_bytes(pickle.dumps(Path.touch))
    with pytest.raises(UserError, match="could run code"):
        read_weights(tmp_path / "a.pth")
