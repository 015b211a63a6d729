"""As much CIFAR-10 accuracy per minute as five convolutions and three dense layers can give.

    alexnet train --config cifar10

docs/results.md has its accuracy and time; --epochs buys more. The 2012 paper reports 89% for its own CIFAR net.

Crops of 31 pixels pool to 15, 7 and 3 with no padding, and give Fourier transforms of size 16 and 8.
"""

from alexnet_jax.config import Augment, Config, Input, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        data="cifar10",
        model=Model("small", filters=(64, 128, 192, 192, 192), kernels=(3,) * 5, units=512, dropout=0.0, image_size=31),
        input=Input(resize=32, crop="center"),
        augment=Augment(translate=3),
        epochs=16,
        reference_batch=256,
        learning_rate=0.1,
        label_smoothing=0.1,
        optimizer=Optimizer("muon", momentum=0.7, trunk_rate=1.2),
        schedule=Schedule("linear", warmup=0.05),
    )
