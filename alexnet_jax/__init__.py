"""AlexNet in JAX: a Flax module, `fit` to train it on any mesh, and `load` to open what was trained."""

from importlib import import_module
from typing import Any

_HOMES = {
    "model.module": ("AlexNet",),
    "model.layers": ("Conv", "Pool", "AverageTo", "LRN", "BatchNorm", "ReLU", "Tanh", "Root", "Dropout", "Dense"),
    "runs.fit": ("fit",),
    "runs.train": ("train",),
    "runs.settle": ("prepare_data",),
    "runs.planning": ("plan",),
    "runs.study": ("run_study",),
    "parallel.layouts": ("Layout", "Hybrid"),
    "parallel.checking": ("check_layout",),
    "inference.classifier": ("load",),
    "inference.evaluation": ("evaluate",),
    "inference.checking": ("check",),
    "report.page": ("write_report",),
    "store.models": ("export",),
    "config": ("Config", "load_config"),
    "errors": ("UserError",),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and the loader's workers never wait for JAX."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
