"""Which examples make up a batch: a function of the seed and the step, whatever the devices.

A seeded shuffle deals the examples once into stripes. Each run of batch / stripes rows draws from a stripe of its own,
which is reshuffled in each of its epochs. So a device needs only the stripes of its rows.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from alexnet_jax.data.crops import Crop
from alexnet_jax.data.pack import Split

STRIPE_EXAMPLES = 100  # at least, so that stripes' sizes differ by 1% at most
PLANNED_ROWS, PLANNED_STEPS = 2**16, 256  # the most that is worked out at once
SHUFFLE, CROP, DEAL, SHUFFLE_LONGER = range(4)  # streams of random numbers


def choose_stripes(count: int, batch: int) -> int:
    """The largest divisor of the batch size that leaves enough of `count` examples in each stripe."""
    most = max(1, min(batch, count // STRIPE_EXAMPLES))
    return next(stripes for stripes in range(most, 0, -1) if batch % stripes == 0)


def held_stripes(stripes: int, shard: int, shards: int) -> range:
    """The stripes that one of a batch's equal shards draws from."""
    return range(shard * stripes // shards, -(-(shard + 1) * stripes // shards))


class BatchPlan(NamedTuple):
    """Arrays of (steps, rows, ...)."""

    examples: np.ndarray
    epochs: np.ndarray
    draws: np.ndarray
    boxes: np.ndarray


@dataclass(frozen=True)
class Order:
    count: int  # of examples
    batch: int
    seed: int
    stripes: int

    def __post_init__(self) -> None:
        if self.batch % self.stripes or self.stripes > self.count:
            raise ValueError(f"{self.count} examples in batches of {self.batch} cannot make {self.stripes} stripes")

    @cached_property
    def _dealt(self) -> np.ndarray:
        """The examples, stripe after stripe. The first count % stripes of them hold one more than the others."""
        if self.stripes == 1:
            return np.arange(self.count)
        return np.random.default_rng([self.seed, DEAL]).permutation(self.count)

    def members(self, stripes: range) -> np.ndarray:
        """The examples in some stripes, sorted."""
        length, longer = divmod(self.count, self.stripes)
        start, stop = (stripe * length + min(stripe, longer) for stripe in (stripes.start, stripes.stop))
        return np.sort(self._dealt[start:stop])

    @property
    def planned_steps(self) -> int:
        """How many steps to plan at once, so that NumPy's cost for each call counts for little."""
        return max(1, min(PLANNED_STEPS, PLANNED_ROWS // self.batch))

    def plan(self, first: int, rows: np.ndarray, crop: Crop, split: Split) -> BatchPlan:
        """Some rows of the batches of `planned_steps` steps."""
        steps = range(first, first + self.planned_steps)
        examples, epochs, draws = (each[:, rows] for each in (*self.examples(steps), self.draws(steps, crop.draws)))
        heights, widths = (split.rows[side][examples.ravel()] for side in ("height", "width"))
        boxes = crop.boxes(heights, widths, draws.reshape(examples.size, crop.draws))
        return BatchPlan(examples, epochs, draws, boxes.reshape(*examples.shape, -1))

    def examples(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """Each row's example, and how often it was drawn before. Both are (steps, batch)."""
        length, longer = divmod(self.count, self.stripes)
        rows = self.batch // self.stripes
        start, stop = steps.start * rows, steps.stop * rows  # in each stripe's endless run of epochs
        places, epochs = np.empty((2, self.stripes, stop - start), np.int64)
        groups = [(0, longer, length + 1, SHUFFLE_LONGER), (longer, self.stripes, length, SHUFFLE)]
        for first, last, size, stream in groups if longer else groups[1:]:
            parts = [
                _shuffled(last - first, size, self.seed, stream, e)[:, max(start - e * size, 0) : stop - e * size]
                for e in range(start // size, (stop - 1) // size + 1)
            ]
            places[first:last] = first * (length + 1) + np.concatenate(parts, axis=1)
            epochs[first:last] = np.arange(start, stop) // size

        def by_step(values: np.ndarray) -> np.ndarray:
            return values.reshape(self.stripes, len(steps), rows).swapaxes(0, 1).reshape(len(steps), self.batch)

        return self._dealt[by_step(places)], by_step(epochs)

    def draws(self, steps: range, numbers: int) -> np.ndarray:
        """Random numbers from 0 to 1 for each row's crop: (steps, batch, numbers)."""
        draws = np.empty((len(steps), self.batch, numbers))
        if self.stripes > 1:  # one long stream, since seeding a generator costs more than a small batch does
            stream = np.random.PCG64([self.seed, CROP])
            stream.advance(steps.start * self.batch * numbers)
            np.random.Generator(stream).random(out=draws)
        elif numbers:  # as in format-1 runs
            for step, out in zip(steps, draws, strict=True):
                np.random.default_rng([self.seed, CROP, step]).random(out=out)
        return draws


@lru_cache(maxsize=4)
def _shuffled(stripes: int, size: int, seed: int, stream: int, epoch: int) -> np.ndarray:
    """The numbers up to stripes × size, a row for each stripe, shuffled within the rows."""
    places = np.arange(stripes * size).reshape(stripes, size)
    return np.random.default_rng([seed, stream, epoch]).permuted(places, axis=1, out=places)
