"""Distillation: a small student learns from a teacher's probabilities, and never reads a label.

    python examples/distil.py

The teacher is the quickstart's model, which is trained first unless runs/quickstart has it.
"""

import jax
import optax

from alexnet_jax import AlexNet, fit, load, train

STUDENT = AlexNet("small", filters=(8, 16, 32, 32, 32), units=64)


def imitating(teacher, temperature=4.0):
    """A loss. The teacher sees the student's own input, so the two must share their size and normalisation."""

    def distillation_loss(logits, batch):
        taught = teacher.module.apply(teacher.variables, batch["image"])
        divergence = optax.kl_divergence(jax.nn.log_softmax(logits / temperature), jax.nn.softmax(taught / temperature))
        return temperature**2 * divergence  # which keeps the gradients' size at any temperature

    return distillation_loss


def main(teacher_config="quickstart", student=STUDENT, data="shapes", steps=150, out="runs/student"):
    teacher = load(train(teacher_config))
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, steps))
    return fit(student, optimizer, data, steps=steps, batch_size=64, out=out, loss=imitating(teacher))


if __name__ == "__main__":
    main()
