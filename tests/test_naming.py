from functools import partial

import numpy as np
import optax

from alexnet_jax.naming import describe


def focal(logits, batch, *, gamma=2.0):
    return gamma * logits


def test_objects_that_compute_differently_are_described_differently_and_equal_ones_alike():
    def objects():
        yield from (optax.sgd(0.1), optax.sgd(np.float32(0.5)), optax.sgd(0.1, 0.9), optax.sgd(0.1, 0.9, nesterov=True))
        yield from (optax.inject_hyperparams(optax.sgd)(rate) for rate in (0.1, 0.2))
        yield from (optax.MultiSteps(optax.adam(0.1), every) for every in (2, 3))
        yield from (optax.adam(optax.cosine_decay_schedule(0.1, steps)) for steps in (10, 20))
        yield from (optax.partition({"a": optax.sgd(rate)}, lambda _: "a") for rate in (0.1, 0.2))
        yield from (optax.lion, focal, partial(focal, gamma=3.0))

    first, again = ([describe(each) for each in objects()] for _ in range(2))
    assert first == again and len(set(first)) == len(first) and first[0] == "chain(identity, scale(-0.1))"
