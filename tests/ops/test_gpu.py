"""What a GPU would be given, lowered for CUDA from a CPU."""

import re

import jax
import pytest

from alexnet_jax.config import Model
from alexnet_jax.model.variants import VARIANTS, build_network
from alexnet_jax.ops.kernels import CPU, GPU, choose_kernels
from tests.steps import make_step, narrow, trace


def convolutions(step):
    text = trace(step, 8).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"stablehlo\.convolution.*", text)


def test_the_back_end_chooses_the_kernels(monkeypatch):
    assert choose_kernels() is choose_kernels(128) is CPU
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert choose_kernels() is choose_kernels(1) is GPU


@pytest.mark.parametrize("precision, kind", [("bfloat16", "bf16"), ("float32", "f32")])
def test_convolutions_are_nhwc_in_the_runs_precision_and_never_tf32(precision, kind):
    found = convolutions(make_step(narrow("paper"), "row", 2, 2, precision=precision))
    assert len(found) == 5 + 5 + 4  # forward, filters' gradients, and inputs' but for conv1
    assert sum("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in found) == 5
    assert all(set(re.findall(r"x(\w?f\d+)>", line)) == {kind} and "HIGHEST" in line for line in found)


@pytest.mark.parametrize("variant, size", [*((variant, None) for variant in VARIANTS), ("owt", 161), ("small", 31)])
def test_every_convolution_has_channels_in_eights(variant, size):
    found = convolutions(make_step(build_network(Model(variant, image_size=size), 10), precision="bfloat16"))
    last_axes = [int(count) for line in found for count in re.findall(r"x(\d+)xbf16>", line)]
    assert len(last_axes) == 3 * 14 and all(count % 8 == 0 for count in last_axes)
    if size is None and variant != "small":
        assert "tensor<8x57x57x64xbf16>, tensor<3x3x64x" in found[0]  # the form that was timed
