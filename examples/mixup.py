"""Mixup and CutMix as a `transform`, which runs on the devices and sees the whole batch.

    python examples/mixup.py

Both turn the labels into probabilities, (N, classes), which the built-in loss takes as well as class numbers.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax

from alexnet_jax import AlexNet, fit

MODEL = AlexNet("small", classes=10, filters=(16, 32, 48, 48, 32), units=128)


def blend(batch, mask, classes):
    """Each example with the one before it. `mask` is that one's share of each pixel, and so of the label."""
    images, labels, share = batch["image"], jax.nn.one_hot(batch["label"], classes), mask.mean()
    return batch | {
        "image": (1 - mask) * images + mask * jnp.roll(images, 1, axis=0),
        "label": (1 - share) * labels + share * jnp.roll(labels, 1, axis=0),
    }


def mixup(batch, key, classes, alpha=0.2):
    """The same share of every pixel."""
    return blend(batch, jax.random.beta(key, alpha, alpha), classes)


def cutmix(batch, key, classes):
    """All of a square, whose area is uniform before the image's edges cut it."""
    side, (area_key, centre_key) = batch["image"].shape[1], jax.random.split(key)
    reach = side * jnp.sqrt(jax.random.uniform(area_key)) / 2
    centre = jax.random.uniform(centre_key, (2, 1), maxval=side)
    rows, columns = jnp.abs(jnp.arange(side) + 0.5 - centre) < reach
    return blend(batch, jnp.float32(rows[:, None, None] & columns[:, None]), classes)  # (side, side, 1)


def mixup_or_cutmix(batch, key, classes):
    coin, key = jax.random.split(key)
    heads, tails = (partial(mix, batch, key, classes) for mix in (mixup, cutmix))
    return jax.lax.cond(jax.random.bernoulli(coin), heads, tails)


def main(model=MODEL, data="shapes", steps=150, out="runs/mixup"):
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))
    transform = partial(mixup_or_cutmix, classes=model.classes)
    return fit(model, optimizer, data, steps=steps, batch_size=64, out=out, transform=transform)


if __name__ == "__main__":
    main()
