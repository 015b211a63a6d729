import pytest

from alexnet_jax.data import order, pages, reader
from tests.feed.pictures import coordinates, raw_split


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    """Enough for eight stripes of two sizes, in several shapes."""
    shapes = [(12, 20), (12, 12), (17, 12), (12, 15)]
    return raw_split(tmp_path_factory.mktemp("pack"), [coordinates(i, *shapes[i % 4]) for i in range(803)], 12)


@pytest.fixture
def several_of_everything(monkeypatch):
    """Several pieces to a batch, pages to a device and tables to a run."""
    monkeypatch.setattr(reader, "PIECE_IMAGES", 20)
    monkeypatch.setattr(pages, "PAGE_BYTES", 25_000)
    monkeypatch.setattr(order, "PLANNED_STEPS", 7)
