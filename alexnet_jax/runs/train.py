"""`train`: a config as the arguments of `fit`."""

from pathlib import Path
from typing import Any

from alexnet_jax.config import Config, changed, load_config
from alexnet_jax.model.module import AlexNet
from alexnet_jax.parallel import cluster
from alexnet_jax.runs.fit import fit
from alexnet_jax.runs.processes import run_processes


def train(config: Config | str | Path, **overrides: Any) -> Path:
    """Train or resume a config (or its name, or its file), and return the run folder.

    An override is a field's name and its new value. A dict changes some fields of a part: `model={"dropout": 0.1}`.
    """
    cluster.join_slurm()  # before a config file can start JAX
    config = changed(config if isinstance(config, Config) else load_config(config), overrides)
    return Path(run_processes(fit_config, config) if config.processes > 1 else fit_config(config))


def fit_config(config: Config) -> str:
    options = dict(vars(config))
    return str(fit(AlexNet.from_config(options.pop("model")), options.pop("optimizer"), options.pop("data"), **options))
