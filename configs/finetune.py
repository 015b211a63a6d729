"""Your own photos, from pretrained weights.

    alexnet train --config finetune --data photos/

First a new classifier learns from the frozen network, whose trunk sees each photo and its mirror only once.
Then conv3 and everything after it adapt, gently. Pretrained fc6 and fc7 are kept; weights without them get
a linear classifier on the square roots of conv5's features. Rare classes count as much as common ones, unless you
give `--class-shares data`. docs/transfer.md has the measurements.
"""

from alexnet_jax.config import Config, Model, Optimizer, Schedule, Stage


def get_config() -> Config:
    return Config(
        init="torchvision",
        model=Model(head="auto"),
        epochs=49,
        reference_batch=64,
        learning_rate=3e-4,
        label_smoothing=0.02,
        class_shares="equal",
        optimizer=Optimizer("adamw", weight_decay=0.01, trunk_rate=5),
        schedule=Schedule("cosine", warmup=0.1),
        stages=(
            Stage(share=40, first_layer="fc8", cached_views=2, crop="center"),
            Stage(share=9, first_layer="conv3", rate=0.2),
        ),
    )
