"""AlexNet in JAX: `train(config)` makes a run folder, and `load(model)` opens one."""

from importlib import import_module
from typing import Any

_HOMES = {
    "train": "alexnet_jax.training.run",
    "AlexNet": "alexnet_jax.model.module",
    "load": "alexnet_jax.inference.classifier",
    "load_config": "alexnet_jax.config",
    "Config": "alexnet_jax.config",
    "UserError": "alexnet_jax.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and the loader's workers never wait for JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
