"""Your own optimizer, loss and tracker. `fit` adds the sharding, the checkpoints and the report.

python examples/own_optimizer.py
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
import optax

from alexnet_jax import AlexNet, fit

MODEL = AlexNet("small", filters=(16, 32, 48, 48, 32), units=128)


def sign_of_momentum(decay=0.9):
    """Signum: every weight moves by the same amount, in the direction of its average gradient."""

    def update(grads, momentum, params=None):
        momentum = jax.tree.map(lambda m, g: decay * m + (1 - decay) * g, momentum, grads)
        return jax.tree.map(jnp.sign, momentum), momentum

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def focal_loss(logits, batch, gamma=2.0):
    """Cross-entropy for each example, in which those that are already right count for less."""
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return (1 - jnp.exp(-loss)) ** gamma * loss


class Tracker:
    """Keeps each metric by step. Anything that takes a dict will do, such as `print` or `wandb.log`."""

    def __init__(self):
        self.history = defaultdict(dict)

    def __call__(self, row):
        for name, value in row.items():
            self.history[name][row["step"]] = value


def main(model=MODEL, data="shapes", steps=100, out="runs/own_optimizer"):
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        sign_of_momentum(),
        optax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(optax.cosine_decay_schedule(1e-3, steps)),
    )
    tracker = Tracker()
    run = fit(model, optimizer, data, steps=steps, batch_size=64, out=out, loss=focal_loss, callbacks=[tracker])
    for step, top1 in tracker.history["top1"].items():
        print(f"The tracker saw {top1:.1%} at step {step}.")
    return run, tracker


if __name__ == "__main__":
    main()
