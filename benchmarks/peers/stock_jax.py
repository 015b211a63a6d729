"""torchvision's AlexNet in stock Flax (lax.conv, reduce_window). Prints each SGD step's images/s, as JSON."""

import json
import sys
import time
from functools import partial

import flax.linen as nn
import jax
import optax

batch, steps = map(int, sys.argv[1:])
pool = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))
model = nn.Sequential(
    [
        *(nn.Conv(64, (11, 11), 4, 2), nn.relu, pool, nn.Conv(192, (5, 5)), nn.relu, pool),
        *(nn.Conv(384, (3, 3)), nn.relu, nn.Conv(256, (3, 3)), nn.relu, nn.Conv(256, (3, 3)), nn.relu, pool),
        *(lambda x: x.reshape(len(x), -1), nn.Dense(4096), nn.relu, nn.Dense(4096), nn.relu, nn.Dense(1000)),
    ]
)
rule = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(1e-4, 0.9))


@partial(jax.jit, donate_argnums=(0, 1))
def step(params, state, x, labels):
    grads = jax.grad(lambda p: optax.softmax_cross_entropy_with_integer_labels(model.apply(p, x), labels).mean())(
        params
    )
    updates, state = rule.update(grads, state, params)
    return optax.apply_updates(params, updates), state


x, labels = jax.random.normal(jax.random.key(0), (batch, 224, 224, 3)), jax.numpy.arange(batch)
params = jax.jit(model.init)(jax.random.key(0), x)
state, rates = rule.init(params), []
for _ in range(steps):
    start = time.perf_counter()
    params, state = jax.block_until_ready(step(params, state, x, labels))
    rates.append(batch / (time.perf_counter() - start))
print(json.dumps(rates))
