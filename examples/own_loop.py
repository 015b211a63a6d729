"""Your own training loop: `AlexNet` is an ordinary Flax module, and the rest is plain JAX and optax.

python examples/own_loop.py
"""

import jax
import numpy as np
import optax

from alexnet_jax import AlexNet, Config, prepare_data

MODEL = AlexNet("small", classes=10, filters=(16, 32, 48, 48, 32), units=128)


def arrays(data, split):
    """Normalised images (N, side, side, 3), and their labels."""
    images = data.splits[split]
    pixels = np.stack([images.view(i) for i in range(len(images))])
    return np.float32((pixels / 255 - data.mean) / data.std), images.labels


def main(model=MODEL, data="shapes", steps=100, batch_size=64):
    data = prepare_data(Config(model=model.config), data)
    images, labels = arrays(data, "train")
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))

    def loss_fn(params, stats, x, y, key):
        variables = {"params": params, "batch_stats": stats}
        logits, new = model.apply(variables, x, train=True, rngs={"dropout": key}, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new["batch_stats"]

    @jax.jit
    def train_step(params, stats, optimizer_state, x, y, key):
        (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, stats, x, y, key)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), stats, optimizer_state, loss

    init_key, *step_keys = jax.random.split(jax.random.key(0), 1 + steps)
    variables = jax.jit(model.init)(init_key, images[:1])
    params, stats = variables["params"], variables["batch_stats"]
    optimizer_state, rng = optimizer.init(params), np.random.default_rng(0)
    for step, key in enumerate(step_keys, 1):
        batch = rng.integers(len(images), size=batch_size)
        params, stats, optimizer_state, loss = train_step(
            params, stats, optimizer_state, images[batch], labels[batch], key
        )
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")

    images, labels = arrays(data, "val")
    logits = jax.jit(model.apply)({"params": params, "batch_stats": stats}, images)
    accuracy = np.mean(np.argmax(logits, 1) == labels)
    print(f"validation accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
