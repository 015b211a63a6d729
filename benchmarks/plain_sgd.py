"""The step that the benchmarks time: SGD with momentum and decay, at a rate that cannot diverge."""

from alexnet_jax.config import Config, Schedule


def get_config() -> Config:
    return Config(learning_rate=1e-4, schedule=Schedule("constant"), steps=10**6, checkpoint_every=10**6)
