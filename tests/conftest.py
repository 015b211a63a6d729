"""Every test sees eight simulated devices and a cache folder of its own."""

import json
import os
import subprocess
from pathlib import Path

import jax
import pytest

import alexnet_jax
from alexnet_jax.cli import main
from tests import tiny
from tests.smooth import SMOOTH
from tests.tiny import TINY, write_colours

os.environ["JAX_PLATFORMS"] = "cpu"  # for the commands that tests start, too
# The tests' programs run for a moment each, so optimising their machine code would be most of the time.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compiled programs are shared by all of pytest's workers, and by the commands that they start."""
    os.environ["ALEXNET_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    shared = (
        tmp_path_factory.getbasetemp().parent if "PYTEST_XDIST_WORKER" in os.environ else tmp_path_factory.getbasetemp()
    )
    jax.config.update(
        "jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{shared}/programs")
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"


@pytest.fixture(scope="session")
def run_torch():
    """Runs a script in a folder, with the Python that has PyTorch."""
    if not os.environ.get("TORCH_PYTHON"):
        pytest.skip("TORCH_PYTHON is not set")
    python = Path(os.environ["TORCH_PYTHON"]).absolute()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return lambda script, folder: subprocess.run([python, "-c", script], cwd=folder, env=environment, check=True)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three colours as class folders, with splits."""
    folder = tmp_path_factory.mktemp("data") / "mes photos d'été"
    write_colours(folder / "train", 12)
    write_colours(folder / "val", 5, seed=1)
    return folder


@pytest.fixture(scope="session")
def finished_run(photos, tmp_path_factory):
    """Tests copy it before they change it."""
    return alexnet_jax.train(TINY, data=photos, out=tmp_path_factory.mktemp("runs") / "finished")


@pytest.fixture(scope="session")
def smooth_run(photos, tmp_path_factory):
    return alexnet_jax.train(SMOOTH, data=photos, out=tmp_path_factory.mktemp("runs") / "smooth")


@pytest.fixture
def no_report(monkeypatch):
    """For tests of training alone, in which the page would take most of the time."""
    monkeypatch.setattr("alexnet_jax.runs.fit._report", lambda job: None)


@pytest.fixture
def alexnet(capsys):
    """The command in this process: what it printed, once its status is checked."""

    def command(*arguments, status=0):
        got = main.run([str(argument) for argument in arguments])
        out, errors = capsys.readouterr()
        assert got == status, errors
        return json.loads(out) if "--json" in arguments and not status else out + errors

    return command


@pytest.fixture
def train_command(alexnet, photos):
    """`alexnet train` of the tiny config, on the photos unless the flags say otherwise."""

    def command(out, *flags, status=0):
        data = () if "--data" in flags else ("--data", photos)
        return alexnet("train", "--config", tiny.__file__, *data, "--out", out, *flags, status=status)

    return command
