"""Your own layout: checked against one device, compared with the built-in ones, and trained.

    python examples/own_layout.py

The built-in hybrid layouts bring the activations to the weights. This one brings the weights to the activations, as
fully sharded data parallelism does. On a CPU the devices are simulated.
"""

import optax
from jax import P, lax

from alexnet_jax import AlexNet, Config, Layout, check_layout, fit, plan
from alexnet_jax.config import Mesh

MODEL = AlexNet("small", filters=(16, 32, 48, 48, 32), units=128)


class FullySharded(Layout):
    """Each of K devices keeps its own b examples, and 1/K of every dense kernel and of its optimizer's state."""

    def spec(self, node, name):
        return P("model") if node.in_head and name == "kernel" else P()

    def dense(self, x, kernel, first, last):
        # The backward pass follows by autodiff: it scatters the sum of the devices' gradients.
        kernel = self.send(lax.all_gather, kernel, tiled=True)  # (inputs / K, units) -> (inputs, units)
        return x @ kernel  # (b, units)


def main(model=MODEL, data="shapes", steps=100, out="runs/own_layout", devices=2):
    error = check_layout(FullySharded, devices=devices)  # first, since it starts JAX with that many
    print(f"It agrees with one device to {error:.0e}.")

    plans = plan(Config(batch_size=1024, mesh=Mesh(FullySharded, model=8)), devices=8)
    print("What each of 8 devices would send and hold in a step of the full-size AlexNet:")
    for row in plans:
        sent, held = row["bytes_sent_per_device"] / 1e6, row["memory_per_device"] / 1e6
        print(f"{row['layout']:>14} {row['data']}×{row['model']} {sent:6.0f} MB {held:6.0f} MB")

    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))
    run = fit(model, optimizer, data, steps=steps, batch_size=64, out=out, layout=FullySharded, mesh={"model": devices})
    return run, plans


if __name__ == "__main__":
    main()
