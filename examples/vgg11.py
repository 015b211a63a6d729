"""VGG-11 as a table, under a hybrid layout: data-parallel convolutions, model-parallel dense layers.

    python examples/vgg11.py

It trains at a quarter of the width, which suits a CPU, where two devices are simulated. `main(width=64)` is VGG's own.
"""

import optax

from alexnet_jax import AlexNet, BatchNorm, Conv, Dense, Dropout, Pool, ReLU, fit


def conv(filters):
    return [Conv(filters, size=3), BatchNorm(), ReLU()]


def vgg11(width=64):
    """Simonyan and Zisserman's configuration A, with batch norm. `AlexNet` adds the classifier."""
    return [
        [conv(width), Pool(2, 2)],
        [conv(2 * width), Pool(2, 2)],
        [conv(4 * width), conv(4 * width), Pool(2, 2)],
        [conv(8 * width), conv(8 * width), Pool(2, 2)],
        [conv(8 * width), conv(8 * width), Pool(2, 2)],
        [Dense(64 * width), ReLU(), Dropout(0.5)],
        [Dense(64 * width), ReLU(), Dropout(0.5)],
    ]


def main(width=16, data="shapes", steps=100, out="runs/vgg11"):
    model = AlexNet(vgg11(width), image_size=32)
    optimizer = optax.adamw(optax.cosine_decay_schedule(2e-3, steps))
    mesh = {"model": 2, "cpu_devices": 2}  # each pair of devices shares one copy of the dense layers
    return fit(model, optimizer, data, steps=steps, batch_size=64, out=out, layout="row", mesh=mesh)


if __name__ == "__main__":
    main()
