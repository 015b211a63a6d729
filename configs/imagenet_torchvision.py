"""The recipe behind torchvision's IMAGENET1K_V1 weights.

    alexnet train --config imagenet_torchvision --data /data/imagenet

Published: 56.522% top-1 and 79.066% top-5 from the centre crop (torchvision's documentation of alexnet).
We have not measured its accuracy.

Departures from torchvision's reference script:
- Random resized crops are cut from packed images whose short side is 256, not from the originals, so small
  crops have less detail. Training images are recoded as JPEG.
- Batches run on across epochs, so none is short.
- bfloat16 arithmetic on a GPU, with float32 weights (--precision float32 for the original).
"""

from alexnet_jax.config import Config, Input, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        model=Model("torchvision", init="pytorch"),
        input=Input(crop="resized", normalize="imagenet"),
        epochs=90,
        reference_batch=256,
        learning_rate=0.01,
        optimizer=Optimizer("sgd", weight_decay=1e-4, decay_biases=True),
        schedule=Schedule("steps", milestones=(1 / 3, 2 / 3), factor=0.1),
        log_every=100,
    )
