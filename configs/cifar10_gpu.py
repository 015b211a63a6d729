"""`cifar10` for a GPU: wider, for 50 epochs, at twice the batch.

    alexnet train --config cifar10_gpu

90.7% top-1 with one seed, on an H100 at commit 2f86ffc, on a JPEG copy of CIFAR-10 (docs/results.md). Its rates and
augmentation are those of `cifar10`, and have not been tuned for this width.
"""

from alexnet_jax.config import Config, load_config, override


def get_config() -> Config:
    changes = {"model.filters": (128, 384, 512, 512, 512), "epochs": 50, "batch_size": 512}
    return override(load_config("cifar10"), changes | {"name": "cifar10_gpu"})
