"""Our recipe for passing 60% top-1 in few GPU minutes. That is its aim: we have not measured its accuracy.

    alexnet train --config imagenet_fast --data /data/imagenet --input.encoding raw

Nothing is published for it. For scale, cuda-convnet2 has 57.45% after 90 epochs without batch norm, and
imgclsmob 60.70% for a network of `owt`'s size. It departs from imagenet_1gpu by batch norm in place of LRN, a
large batch with warm-up, cosine decay over 40 epochs, label smoothing, averaged weights, and no colour noise.
docs/experiments.md weighs these parts in short runs on CIFAR-10.

Past a batch of 4,096 use LARS: --optimizer.name lars --learning-rate 2 --optimizer.bias-rate 0.02.
"""

from alexnet_jax.config import Config, Model, Optimizer, Schedule


def get_config() -> Config:
    return Config(
        model=Model("owt_bn"),
        precision="bfloat16",
        epochs=40,
        reference_batch=1024,
        learning_rate=0.1,
        optimizer=Optimizer("nesterov", weight_decay=5e-4),
        schedule=Schedule("cosine", warmup=0.05),
        label_smoothing=0.1,
        average=0.999,
        log_every=100,
    )
