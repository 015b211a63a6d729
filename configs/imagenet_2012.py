"""The 2012 paper: two towers, its initialisation, LRN and update rule, and a rate cut by ten on plateaus.

    alexnet train --config imagenet_2012 --data /data/imagenet

On two GPUs, --mesh.layout towers also places it as the paper does.

Published: 59.3% top-1 and 81.8% top-5 on the 2012 validation set, from ten crops (Krizhevsky, Sutskever and
Hinton, 2012, section 6). We have not measured its accuracy.

Departures from the paper:
- A plateau is five epochs without a better validation loss; the paper's were judged by eye.
- The mean colour is subtracted, not the mean image.
- conv1 pads by three at the bottom and right, as the 2012 code does, to get 55×55 from 224.
- Training crops come from the whole resized image, not its central square, and images are recoded as JPEG.
- Colour noise is scaled by the roots of the eigenvalues, as in the 2012 code.
- Dropout scales up in training rather than down at test time.
- Biases do not decay.
- bfloat16 arithmetic on a GPU, with float32 weights.

This initialisation can sit at a loss of 6.9 for a long time; --model.init he --input.normalize data does not.
"""

from alexnet_jax.config import Augment, Config, Input, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        model=Model("paper", init="paper"),
        input=Input(normalize="mean"),
        epochs=90,
        reference_batch=128,
        learning_rate=0.01,
        optimizer=Optimizer("paper", weight_decay=5e-4),
        schedule=Schedule("plateau", factor=0.1, patience=4, max_cuts=3),
        augment=Augment(pca_noise=0.1),
        ten_crop=True,
        log_every=100,
    )
