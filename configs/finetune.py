"""Fine-tune."""

from alexnet_jax.config import Config, Model, Optimizer, Stage


def get_config() -> Config:
    return Config(
        init="torchvision",
        model=Model("torchvision", head="auto"),
        epochs=20,
        reference_batch=64,
        learning_rate=1e-3,
        optimizer=Optimizer("adamw", weight_decay=0.01),
        stages=(
            Stage(share=15, first_layer="head", cached_views=2),
            Stage(share=5, rate=0.1, first_layer="conv3"),
        ),
    )
