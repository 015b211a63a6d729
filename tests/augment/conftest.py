from tests.weights.conftest import run_torch  # noqa: F401
