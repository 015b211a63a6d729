import itertools
import math

import numpy as np
import pytest

from alexnet_jax.data.crops import Crop
from alexnet_jax.errors import UserError
from tests.feed.pictures import coordinates


def plain_box(crop, height, width, draws):
    """One image at a time, as format-1 runs worked their boxes out."""
    if crop.kind != "resized":
        h, w = (crop.resize * side // min(height, width) for side in (height, width))
        if crop.kind == "center":
            return [0, 0, height, width, h, w, round((h - crop.size) / 2), round((w - crop.size) / 2)]
        return [0, 0, height, width, h, w, int(draws[0] * (h - crop.size + 1)), int(draws[1] * (w - crop.size + 1))]
    whole = [crop.size, crop.size, 0, 0]
    for i in range(2, 22, 2):
        area, ratio = height * width * (0.08 + draws[i] * 0.92), 0.75 * (16 / 9) ** draws[i + 1]
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return [int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w, *whole]
    h, w = min(height, round(width / 0.75)), min(width, round(height * 4 / 3))
    return [(height - h) // 2, (width - w) // 2, h, w, *whole]


@pytest.mark.parametrize("kind", ["center", "random", "resized"])
def test_boxes_are_those_of_format_1_runs_and_within_reach_of_the_taps(kind):
    crop, rng = Crop(kind, 27, 32), np.random.default_rng(0)
    (heights, widths), draws = rng.integers(1, 300, (2, 3000), np.uint32), rng.random((3000, crop.draws))
    boxes = crop.boxes(heights, widths, draws)
    assert boxes.tolist() == list(map(plain_box, itertools.repeat(crop), heights.tolist(), widths.tolist(), draws))
    for i, shrinking in enumerate((boxes[:300, 2:4] / boxes[:300, 4:6]).max(axis=1)):
        assert crop.taps(heights[i, None], widths[i, None]) >= (math.ceil(shrinking) + 1 if shrinking > 2 else 1)


def test_a_resized_crop_shows_its_box():
    crop, image = Crop("resized", 64, 120), coordinates(0, 120, 200)
    for box in crop.boxes(np.full(20, 120), np.full(20, 200), np.random.default_rng(0).random((20, 22))).tolist():
        (top, left, height, width), pixels = box[:4], crop.cut(image, box).astype(int)
        np.testing.assert_allclose(pixels[0, 0, 1:], (top, left), atol=2)
        np.testing.assert_allclose(pixels[-1, -1, 1:], (top + height - 1, left + width - 1), atol=2)


def test_a_crop_larger_than_its_image_is_refused():
    with pytest.raises(UserError, match="Crops of 9 pixels do not fit in images of 8"):
        Crop("random", 9, 8)


TORCHVISION = """
import numpy as np, torch
from torchvision.transforms import RandomResizedCrop
torch.manual_seed(0)
for width in (341, 1024):
    image = torch.empty(3, 256, width)
    np.save(str(width), [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(5000)])
"""


@pytest.mark.torch
def test_resized_boxes_are_distributed_as_torchvisions(tmp_path, run_torch):
    from scipy.stats import ks_2samp

    run_torch(TORCHVISION, tmp_path)
    for width in (341, 1024):
        draws = np.random.default_rng(0).random((5000, 22))
        ours = Crop("resized", 224, 256).boxes(np.full(5000, 256), np.full(5000, width), draws)[:, :4]
        assert ks_2samp(ours, np.load(tmp_path / f"{width}.npy")).pvalue.min() > 0.001
