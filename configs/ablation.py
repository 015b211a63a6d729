"""What `alexnet study` varies: AlexNet's convolutions at full width, without batch norm, on all of CIFAR-10.

    alexnet study lrn --data cifar10

It keeps the paper's update rule and dropout. A narrower network, fewer images or fewer epochs give other answers.
docs/experiments.md has the studies and their results.
"""

from alexnet_jax.config import Augment, Config, Input, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        data="cifar10",
        model=Model("small", batch_norm=False, dropout=0.5, image_size=31),
        input=Input(resize=32, crop="center"),
        augment=Augment(translate=2),
        epochs=40,
        reference_batch=200,
        learning_rate=0.02,
        optimizer=Optimizer("paper"),
        schedule=Schedule("steps", warmup=0.05, milestones=(0.85,)),
        log_every=25,
    )
