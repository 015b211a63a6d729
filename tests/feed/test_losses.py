import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

from alexnet_jax import AlexNet, fit
from alexnet_jax.config import Input, Optimizer
from alexnet_jax.model.layers import Conv, Dense, Tanh
from tests.tiny import losses


def test_either_place_and_any_devices_give_the_same_losses_on_a_real_photo(tmp_path):
    """Enough patches for eight stripes, which six devices do not divide. Resized crops differ most between places."""
    photo = np.asarray(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).reduce(4))
    corners = np.random.default_rng(0).integers(0, 100, (803, 2))
    data = np.stack([photo[top : top + 20, left : left + 26] for top, left in corners]), corners[:, 0] // 34
    model = AlexNet([Conv(4, size=1), Tanh(), Dense(24), Tanh()], image_size=8)
    options = {
        "steps": 7,
        "stop_at": 6,
        "batch_size": 48,
        "learning_rate": 0.2,
        "log_every": 1,
        "layout": "replicated",
    }

    def run(place, devices):
        where = {"input": Input(resize=20, crop="resized", place=place), "fake_devices": devices}
        return losses(fit(model, Optimizer("nesterov"), data, out=tmp_path / str(devices), **where, **options))

    streamed = run("host", 1)
    assert np.std(streamed) > 0.02  # so that other examples or crops would show
    for devices in (6, 8):
        np.testing.assert_allclose(run("device", devices), streamed, atol=1e-3)
