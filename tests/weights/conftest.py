import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def run_torch():
    """Runs a script in a folder, with the Python that has PyTorch."""
    if not os.environ.get("TORCH_PYTHON"):
        pytest.skip("TORCH_PYTHON is not set")
    python = Path(os.environ["TORCH_PYTHON"]).absolute()
    return lambda script, folder: subprocess.run([python, "-c", script], cwd=folder, check=True)
