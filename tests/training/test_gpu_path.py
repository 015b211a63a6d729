"""What a GPU would be given, lowered for CUDA from a CPU."""

import re

import pytest

from tests.steps import arguments, make_step, narrow


def lowered_for_cuda(precision):
    step = make_step(narrow("paper"), "row", 2, 2, wire=precision, precision=precision)
    return step.jitted.trace(*arguments(step, 8)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("precision, kind", [("bfloat16", "bf16"), ("float32", "f32")])
def test_convolutions_are_nhwc_in_the_runs_precision_and_never_tf32(precision, kind):
    convolutions = re.findall(r"stablehlo\.convolution.*", lowered_for_cuda(precision))
    assert len(convolutions) == 5 + 5 + 4  # forward, filters' gradients, and inputs' but for conv1
    assert sum("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in convolutions) == 5
    assert all(set(re.findall(r"x(\w?f\d+)>", line)) == {kind} and "HIGHEST" in line for line in convolutions)
