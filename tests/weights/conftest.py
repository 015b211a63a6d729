import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from alexnet_jax.config import Model, Preprocessing
from alexnet_jax.model.trained import Trained
from alexnet_jax.model.variants import build_network


@pytest.fixture(scope="session")
def narrow():
    """Makes a narrow trained model. Its biases and statistics are random too, so a lost one shows."""

    def make(variant="small", **changes):
        model = Model(
            variant,
            **{"filters": (12, 12, 8, 8, 4), "units": None if changes.get("head") == "linear" else 16} | changes,
        )
        network, random = build_network(model, 3), np.random.default_rng(0)

        def draw(key, shape):
            if key == "kernel":
                return random.normal(0, (2 / np.prod(shape[:-1])) ** 0.5, shape).astype(np.float32)
            return random.uniform(*((0.5, 2) if key in ("scale", "var") else (-1, 1)), shape).astype(np.float32)

        def tree(kind):
            shapes = {f"{n.name}/{key}": shape for n in network.nodes for key, shape in getattr(n, kind).items()}
            return unflatten_dict({path: draw(path.split("/")[-1], shape) for path, shape in shapes.items()}, sep="/")

        params, stats = tree("parameters"), tree("statistics")
        preprocessing = Preprocessing(network.image_size + 4, network.image_size, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
        return Trained(network, params, stats, ("crème brûlée", "n01440764", 'a "b"'), preprocessing)

    return make
