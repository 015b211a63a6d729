"""Weights files in and out, with the safetensors library as the other party."""

import contextlib
import dataclasses
import functools
import hashlib
import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from alexnet_jax.config import TORCHVISION_PREPROCESSING
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import BatchNorm, Conv, Dense, Dropout, ReLU, Root
from alexnet_jax.model.variants import VARIANTS, Variant
from alexnet_jax.weights import files
from alexnet_jax.weights.exports import write_weights
from alexnet_jax.weights.files import read_weights, write_native
from tests.steps import forward
from tests.weights.examples import state_dict

TRUNK = state_dict("features")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same(a, b):
    assert (a.network, a.classes, a.preprocessing) == (b.network, b.classes, b.preprocessing)
    np.testing.assert_equal((a.params, a.stats), (b.params, b.stats))


def metadata_of(path):
    """Without the checksum, as in the first files of format 1."""
    with safetensors.safe_open(path, "numpy") as file:
        return {key: value for key, value in file.metadata().items() if key != "alexnet_jax_checksum"}


@pytest.mark.parametrize(
    ("prefix", "dtype"),
    [
        ("features.", np.float32),
        ("module.features.", np.float16),
        ("features.module.", ml_dtypes.bfloat16),
        ("_orig_mod.model.features.", np.float64),
        ("", np.float32),
    ],
)
def test_convolutions_alone_are_taken_however_they_are_wrapped(path, prefix, dtype):
    save_file({key.replace("features.", prefix): x.astype(dtype) for key, x in TRUNK.items()}, path)
    trained = read_weights(path)
    assert list(trained.params) == ["conv1", "conv2", "conv3", "conv4", "conv5"]
    assert (trained.classes, trained.preprocessing) == ((), TORCHVISION_PREPROCESSING)
    expected = np.einsum("oihw->hwio", TRUNK["features.3.weight"]).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(trained.params["conv2"]["kernel"], expected, strict=True)
    with pytest.raises(UserError, match="only convolutions"):
        write_weights(trained, path.with_suffix(".onnx"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"features.1.weight": np.ones(1)}, "'features.1.weight' is not expected"),
        ({"features.0.weight": np.ones((96, 3, 11, 11))}, "features.0.weight has shape (96, 3, 11, 11), not (64,"),
        ({"features.6.bias": None}, "features.6.bias is missing"),
        ({"features.0.bias": np.ones(64, np.int8)}, "features.0.bias does not hold floating-point"),
        ({"features.8.bias": np.full(256, np.nan)}, "conv4 has weights that are not finite"),
    ],
)
def test_anything_else_is_refused_by_what_does_not_fit(path, change, complaint):
    save_file({key: x for key, x in (TRUNK | change).items() if x is not None}, path)
    with pytest.raises(UserError, match=f"{path.name}: .*{re.escape(complaint)}"):
        read_weights(path)


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_missing_or_holds_no_weights_is_named(path, content):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=rf"{path.name}: .*or torchvision\.$"):
        read_weights(path)


def test_torchvision_is_downloaded_and_checked_against_its_name(tmp_path, path, monkeypatch):
    save_file(TRUNK, path)
    good = f"alexnet-owt-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    for name in (good, "alexnet-owt-00000000.pth"):
        (tmp_path / name).hardlink_to(path)
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        monkeypatch.setattr(files, "IMAGENET1K_V1", f"http://127.0.0.1:{server.server_port}/{good}")
        assert_same(read_weights("torchvision"), read_weights(path))
        monkeypatch.setattr(files, "IMAGENET1K_V1", f"http://127.0.0.1:{server.server_port}/{name}")
        with pytest.raises(UserError, match="checksum"):
            read_weights("torchvision")


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_export_reads_back_and_its_keys_are_not_torchvisions(path, narrow, variant):
    trained = narrow(variant, head="bottleneck" if variant == "owt" else "variant")
    write_weights(trained, path)
    assert_same(read_weights(path), trained)
    tensors = load_file(path)
    assert all(key.startswith(("params/", "stats/")) for key in tensors)
    np.testing.assert_array_equal(tensors["params/conv2/kernel"], trained.params["conv2"]["kernel"])
    assert json.loads(metadata_of(path)["classes"]) == list(trained.classes)


def test_equal_weights_give_equal_files(tmp_path, narrow):
    trained = narrow()
    write_native(trained, tmp_path / "a")
    on_device = jax.device_put((trained.params, trained.stats))
    write_native(dataclasses.replace(trained, params=on_device[0], stats=on_device[1]), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_imported_weights_outlive_their_file_and_cannot_be_changed_under_a_device(path, narrow):
    write_weights(narrow(), path)
    trained = read_weights(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(trained, narrow())
    with pytest.raises(ValueError, match="read-only"):
        trained.params["conv1"]["kernel"][:] = 0


class Gate(nn.Module):
    @nn.compact
    def __call__(self, x):
        return self.param("gain", nn.initializers.ones, ()) * nn.BatchNorm(True)(nn.Dense(x.shape[-1])(x))


@pytest.mark.parametrize(
    ("block", "head", "levels", "version"),
    [
        ((BatchNorm(), Dropout(0.1)), (BatchNorm(), Dense(4), Dense(4)), None, 1),
        ((), (), (0, 4095), 2),
        ((BatchNorm(), ReLU(), BatchNorm()), (), None, 2),
        ((Root(),), (), None, 2),
        ((), (Dense(4),) * 3, None, 2),
        ((Gate(),), (Gate(),), None, 2),
    ],
)
def test_any_table_reads_back_in_the_oldest_format_that_holds_it(path, narrow, block, head, levels, version):
    trained = narrow(Variant(8, ((Conv(4, 3), *block),), head), filters=None, units=None)
    trained = dataclasses.replace(trained, preprocessing=dataclasses.replace(trained.preprocessing, levels=levels))
    write_weights(trained, path)
    assert_same(read_weights(path), trained)
    assert metadata_of(path)["alexnet_jax_format"] == str(version)
    assert ("levels" in metadata_of(path)["preprocessing"]) == bool(levels)


@pytest.mark.parametrize("name", ["model.onnx", "model.py"])
def test_a_users_own_layer_is_refused_by_name_where_it_cannot_run(tmp_path, narrow, name):
    with pytest.raises(UserError, match=r"Gate \(conv1_gate\) is a Flax layer of your own"):
        write_weights(narrow(Variant(8, ((Conv(4, 3), Gate()),), ()), filters=None, units=None), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fill", [b"\x00", b"\xff"])
def test_overwritten_bytes_are_found_by_the_checksum(path, narrow, fill):
    write_native(narrow(), path)
    content = path.read_bytes()
    path.write_bytes(content[:-8192] + 4096 * fill + content[-4096:])
    with pytest.raises(UserError, match="checksum does not match"):
        read_weights(path)


def test_a_file_without_a_checksum_opens_unless_a_weight_is_not_finite(path, narrow):
    write_native(narrow(), path)
    tensors, metadata = load_file(path), metadata_of(path)
    save_file(tensors, path, metadata)
    assert_same(read_weights(path), narrow())
    save_file(tensors | {"stats/conv2_bn/var": np.full(12, np.inf, np.float32)}, path, metadata)
    with pytest.raises(UserError, match="conv2_bn has weights that are not finite"):
        read_weights(path)


@pytest.mark.parametrize(
    ("key", "old", "new", "complaint"),
    [
        ("alexnet_jax_format", "1", "3", "format '3'.*Upgrade"),
        ("layout", "native", "torchvision", "no tensor like"),
        ("classes", '"n01440764", ', "", "metadata is damaged"),
        ("network", '"image_size": 32', '"image_size": 1000000', "metadata is damaged"),
        ("network", '"units": 16', '"units": 1000000000', "has shape"),
        ("preprocessing", '"resize": 36', '"resize": 1000000', "metadata is damaged"),
        ("preprocessing", "0.5", "0", "metadata is damaged"),
    ],
)
def test_metadata_is_checked(path, narrow, key, old, new, complaint):
    write_weights(narrow(), path)
    metadata = metadata_of(path)
    save_file(load_file(path), path, metadata | {key: metadata[key].replace(old, new)})
    with pytest.raises(UserError, match=complaint):
        read_weights(path)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, narrow):
    path = tmp_path_factory.mktemp("exported") / "model.safetensors"
    write_weights(narrow("paper", image_size=67, head="linear"), path)
    return path


@seeded
@given(st.randoms(use_true_random=True), st.binary(max_size=3))
def test_damage_is_a_user_error_or_changes_nothing(exported, random, junk):
    data, path = exported.read_bytes(), exported.with_name("damaged")
    at = random.randrange(random.choice([8 + int.from_bytes(data[:8], "little"), len(data)]))
    path.write_bytes(data[:at] + junk + data[at + len(junk) :] if junk else data[:at])
    with contextlib.suppress(UserError):
        assert_same(read_weights(path), read_weights(exported))


@settings(seeded, max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from(["0", "-1", "7", "1.5", "NaN", "null", "[]", "1000000000"]))
def test_a_table_that_is_accepted_can_run(exported, random, value):
    metadata, path = metadata_of(exported), exported.with_name("altered")
    table = metadata["network"]
    start, end = random.choice(list(re.finditer(r"\d[\d.e-]*", table))).span()
    save_file(load_file(exported), path, metadata | {"network": table[:start] + value + table[end:]})
    with contextlib.suppress(UserError):
        trained = read_weights(path)
        x = jax.ShapeDtypeStruct((1, *trained.network.nodes[0].input), np.float32)
        logits = jax.eval_shape(functools.partial(forward, trained.network), trained.params, trained.stats, x)
        assert logits.shape == (1, 3)


CAPPED = """
import resource, sys, time
from alexnet_jax.errors import UserError
from alexnet_jax.weights.files import read_weights

assert not {"jax", "onnx"} & set(sys.modules)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**26,) * 2)
for path in sys.argv[1:]:
    try:
        read_weights(path)
    except UserError as error:
        print(error)
assert time.process_time() < 5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_huge_claims_are_refused_quickly_under_a_memory_cap_without_importing_jax(tmp_path):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2**36], "data_offsets": [0, 2**38]}}).encode()
    legacy = (Path(__file__).parent / "saved/legacy.pth").read_bytes()
    claims = {
        "header": (2**40).to_bytes(8, "little") + header,
        "tensor": len(header).to_bytes(8, "little") + header,
        "storage": legacy.replace((24).to_bytes(8, "little"), (2**36).to_bytes(8, "little")),
        "string": legacy.replace(b"X\x05\x00\x00\x00model", b"X\xff\xff\xff\xffmodel"),
    }
    for name, data in claims.items():
        (tmp_path / name).write_bytes(data)
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in claims)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.count("damaged or cut short") == len(claims)
