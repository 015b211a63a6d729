"""Config files."""

import dataclasses
import runpy
from pathlib import Path

from alexnet_jax.config.schema import Config
from alexnet_jax.errors import UserError, users_code

CONFIGS = Path(__file__).parents[1] / "configs"


def load_config(name: str | Path) -> Config:
    """The config in a Python file, or the built-in one of that name."""
    built_in = {path.stem: path for path in sorted(CONFIGS.glob("*.py"))}
    path = Path(name) if Path(name).is_file() else built_in.get(str(name))
    if path is None:
        raise UserError(f"No config {name}. Give a Python file, or one of: {', '.join(built_in)}.")
    with users_code(path, "A config is a Python file whose get_config() returns a Config."):
        config = runpy.run_path(str(path))["get_config"]()
    if not isinstance(config, Config):
        raise UserError(f"{path}: get_config() must return a Config, not {type(config).__name__}.")
    return dataclasses.replace(config, name=path.stem) if config.name == Config.name else config
