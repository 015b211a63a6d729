"""The published transfer-learning baseline for Caltech-256.

    alexnet train --config caltech256 --data 256_ObjectCategories.tar

IMAGENET1K_V1's convolutions, frozen, under a new narrow head for 15 epochs; then every layer for 6.

Published: 64.5% validation and 65.9% test accuracy, and at most 60% with the convolutions frozen. The best
published results for networks of this class are 74-78%. We have not measured it on Caltech-256;
docs/transfer.md has what we did measure. `finetune` is quicker, and was at least as accurate there.

The recipe does not give these, so they are our assumptions: a batch of 64; a tenth of each class for
validation and a tenth for testing, with clutter as a class; centre crops under AutoAugment's ImageNet policy.
"""

from alexnet_jax.config import Augment, Config, Input, Model, Optimizer, Schedule, Stage


def get_config() -> Config:
    return Config(
        init="torchvision",
        model=Model(head="bottleneck", init="pytorch"),
        input=Input(crop="center", val_fraction=0.1, test_fraction=0.1),
        augment=Augment(flip=False, policy="imagenet"),
        epochs=21,
        reference_batch=64,
        learning_rate=1e-3,
        optimizer=Optimizer("adam", weight_decay=0),
        schedule=Schedule("plateau", patience=2),
        stages=(Stage(share=15, first_layer="head"), Stage(share=6, rate=0.1)),
    )
