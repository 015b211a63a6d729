import pytest

import alexnet_jax
from tests.tiny import COLOURS, write_colours


@pytest.fixture(scope="session")
def model(finished_run):
    return alexnet_jax.load(finished_run)


@pytest.fixture(scope="session")
def hard(tmp_path_factory):
    """101 noisy greys, on which a model is often wrong."""
    folder = tmp_path_factory.mktemp("hard")
    write_colours(folder, 34, colours=dict.fromkeys(COLOURS, 90), noise=120)
    (folder / "red" / "0.png").unlink()
    return folder
