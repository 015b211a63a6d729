"""The recipe of "One weird trick", on one GPU.

    alexnet train --config imagenet_1gpu --data /data/imagenet

Published: 57.45% top-1 and 80.19% top-5 from the centre crop, 59.58% and 81.85% from ten (cuda-convnet2's
TrainingExample.md, for the network of Krizhevsky, arXiv:1404.5997). We have not measured its accuracy.

Departures from cuda-convnet2:
- He's initialisation on pixels of unit variance, where it has small Gaussians, biases of 1 and 0-255
  pixels less the mean image (--model.init paper --input.normalize mean comes close).
- Softmax, as in its ImageNet configs. The paper has logistic units (--model.loss logistic).
- Biases follow the weights' schedule at twice their rate; there they have one cut by ten, halfway.
- Crops come from the whole resized image, not its central square, and training images are recoded as JPEG.
- Colour noise uses this data's own PCA, and the image is not divided by 1.1 afterwards.
- bfloat16 arithmetic on a GPU, with float32 weights.
"""

from alexnet_jax.config import Augment, Config, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        model=Model("owt"),
        epochs=90,
        reference_batch=128,
        learning_rate=0.01,
        optimizer=Optimizer("paper", weight_decay=5e-4, bias_rate=2),
        schedule=Schedule("steps", milestones=(0.25, 0.5, 0.75), factor=250 ** (-1 / 3)),
        augment=Augment(pca_noise=0.1),
        ten_crop=True,
        log_every=100,
    )
