"""Every test sees eight simulated devices and a cache folder of its own run."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ALEXNET_CACHE"] = str(tmp_path_factory.mktemp("cache"))
