"""Small splits, and batches of them as a step would see them."""

import itertools
from contextlib import closing
from functools import partial

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from alexnet_jax.data.order import choose_stripes
from alexnet_jax.data.pack import ROW, Split, checksum
from alexnet_jax.feed.training import Feed


def coordinates(number, height=12, width=20):
    """A picture whose pixels say where they are: (image, row, column)."""
    return np.stack([np.full((height, width), number % 256), *np.indices((height, width))], -1).astype(np.uint8)


def raw_split(folder, images, resize):
    """A pack's split of these images, each labelled with its own number."""
    rows = np.zeros(len(images), ROW)
    rows["length"], rows["checksum"] = [i.size for i in images], [np.uint64(checksum(i.tobytes())) for i in images]
    rows["height"], rows["width"], _ = np.transpose([image.shape for image in images])
    rows["offset"], rows["label"] = np.cumsum(rows["length"]) - rows["length"], np.arange(len(images))
    (folder / "train.records").write_bytes(b"".join(image.tobytes() for image in images))
    return Split(folder / "train.records", rows, rows["label"].copy(), resize, b"", [])


def on(data=1, model=1, spec=P(("data", "model"))):  # noqa: B008
    return NamedSharding(Mesh(np.reshape(jax.devices()[: data * model], (data, model)), ("data", "model")), spec)


def feed_of(split, sharding=None, *, batch=48, place="host", workers=0, seed=1):
    stripes = choose_stripes(len(split), batch)
    return Feed(split, sharding or on(), batch=batch, seed=seed, stripes=stripes, place=place, workers=workers)


def compiled_cut(feed, crop):
    return jax.jit(partial(feed.cut, crop)).lower(feed.shapes(crop), np.int32(0)).compile()


def take(feed, crop, steps):
    """Each key of the batches of some steps, stacked. The cut is compiled before anything is loaded."""
    cut = compiled_cut(feed, crop)
    with closing(feed):
        feed.load(lambda: None)
        futures = itertools.islice(feed.batches(crop, steps.start), len(steps))
        batches = [cut(future.result(), np.int32(step)) for step, future in zip(steps, futures, strict=True)]
    return {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
