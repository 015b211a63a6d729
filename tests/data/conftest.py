import pytest

from alexnet_jax.data import encoding


@pytest.fixture
def decoded(monkeypatch):
    """The name of every picture that packing decodes."""
    seen, decode = [], encoding.decode
    monkeypatch.setattr(encoding, "WORTH_PROCESSES", float("inf"))
    monkeypatch.setattr(encoding, "decode", lambda file, name, *rest: seen.append(name) or decode(file, name, *rest))
    return seen
