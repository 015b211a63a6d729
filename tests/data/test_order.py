import numpy as np
import pytest

from alexnet_jax.data.order import Order, choose_stripes, held_stripes
from alexnet_jax.data.pages import planned_bytes


@pytest.mark.parametrize(
    ("count", "batch", "stripes"),
    [
        (1, 8, 1),
        (199, 128, 1),
        (200, 128, 2),
        (700, 96, 6),
        (5000, 127, 1),
        (50_000, 256, 256),
        (1_281_167, 8192, 8192),
    ],
)
def test_stripes_divide_the_batch_and_hold_a_hundred_examples(count, batch, stripes):
    assert choose_stripes(count, batch) == stripes


@pytest.mark.parametrize("batch", [1, 4, 10, 25])
def test_one_stripe_is_the_order_of_format_1_runs(batch):
    order, steps = Order(10, batch, seed=3, stripes=1), range(100 // batch)
    epochs = [np.random.default_rng([3, 0, epoch]).permutation(10) for epoch in range(10)]
    np.testing.assert_array_equal(order.examples(steps)[0].ravel(), np.ravel(epochs))
    np.testing.assert_array_equal(order.draws(range(5, 7), 2)[1], np.random.default_rng([3, 1, 6]).random((batch, 2)))


@pytest.mark.parametrize(("count", "batch"), [(803, 48), (1207, 24), (1600, 16), (150, 64)])
def test_every_image_is_drawn_equally_often_and_knows_its_epoch(count, batch):
    order = Order(count, batch, seed=0, stripes=choose_stripes(count, batch))
    examples, epochs = (values.ravel() for values in order.examples(range(1000 * count // batch)))
    drawn = np.bincount(examples, minlength=count)
    assert abs(drawn / drawn.mean() - 1).max() <= 0.01
    for example in (0, count - 1):
        np.testing.assert_array_equal(epochs[examples == example], np.arange(drawn[example]))


def test_a_step_is_the_same_alone_and_among_others_and_changes_with_seed_and_epoch():
    order = Order(803, 16, seed=0, stripes=8)
    together = order.examples(range(120))[0]
    np.testing.assert_array_equal(together, [order.examples(range(step, step + 1))[0][0] for step in range(120)])
    np.testing.assert_array_equal(order.draws(range(9), 22)[7:], order.draws(range(7, 9), 22))
    assert (together != Order(803, 16, seed=1, stripes=8).examples(range(120))[0]).mean() > 0.9
    assert (together[:50, -1] != together[50:100, -1]).mean() > 0.9  # the last stripe's epoch is 50 steps


@pytest.mark.parametrize("shards", [1, 2, 3, 6, 8, 48])
def test_a_shard_draws_from_exactly_the_stripes_that_it_holds(shards):
    order = Order(803, 48, seed=0, stripes=8)
    for shard, drawn in enumerate(np.hsplit(order.examples(range(2000))[0], shards)):
        np.testing.assert_array_equal(np.unique(drawn), order.members(held_stripes(8, shard, shards)))


def test_imagenet_is_planned_as_an_eighth_on_each_of_eight_devices():
    whole = 1_281_167 * 256 * 341 * 3
    assert planned_bytes(1_281_167, resize=256, devices=8, batch=1024) == pytest.approx(whole / 8, rel=0.03)
    assert planned_bytes(100, resize=32, devices=8, batch=64, aspect=1) == pytest.approx(100 * 3072, rel=0.03)
