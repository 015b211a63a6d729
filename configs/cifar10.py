"""CIFAR-10."""

from alexnet_jax.config import Augment, Config, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        data="cifar10",
        model=Model("small"),
        epochs=10,
        reference_batch=256,
        learning_rate=0.2,
        label_smoothing=0.1,
        optimizer=Optimizer("nesterov"),
        schedule=Schedule("linear", warmup=0.2),
        augment=Augment(translate=2),
    )
