"""A small AlexNet on generated shapes, with its dense layers split over two devices.

    alexnet train --config quickstart

Needs no download. On a CPU the two devices are simulated. docs/results.md has its time and accuracy.
"""

from alexnet_jax.config import Augment, Config, Mesh, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        data="shapes",
        model=Model("small", filters=(32, 64, 96, 96, 64), units=384),
        epochs=3,
        reference_batch=96,
        learning_rate=0.08,
        optimizer=Optimizer("nesterov"),
        schedule=Schedule("linear", warmup=0.15),
        augment=Augment(translate=2),
        mesh=Mesh(layout="row", cpu_devices=2),
    )
