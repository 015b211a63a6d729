"""The forward pass at inference. Validation, `eval`, `predict`, `check` and the report all go through it."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from alexnet_jax.config import Preprocessing
from alexnet_jax.data.images import centre
from alexnet_jax.inference.scores import log_probabilities
from alexnet_jax.model.module import normalise
from alexnet_jax.model.trained import Weights
from alexnet_jax.ops.backend import compiler_options, wait_on_cpu
from alexnet_jax.parallel.sharded import Sharded


class CropPlace(NamedTuple):
    top: int
    left: int
    mirrored: bool = False


def crops(side: int, size: int, ten: bool = False) -> list[CropPlace]:
    """The centre of a square view; with `ten`, its corners and all their mirror images too."""
    middle, end = centre(side, size), side - size
    corners = [(0, 0), (0, end), (end, 0), (end, end)] if ten and end else []
    mirrors = (False, True) if ten else (False,)
    return [CropPlace(top, left, mirrored) for top, left in [(middle, middle), *corners] for mirrored in mirrors]


def central(view: np.ndarray, size: int) -> np.ndarray:
    """The part of one view that the network sees."""
    start = centre(len(view), size)
    return view[start : start + size, start : start + size]


class Forward:
    """A network on a mesh, asked about uint8 views (n, side, side, 3). Each program is compiled once."""

    def __init__(
        self, sharded: Sharded, preprocessing: Preprocessing, precision: str = "float32", deterministic: bool = False
    ) -> None:
        self.sharded, self.preprocessing, self.precision = sharded, preprocessing, precision
        self.network = sharded.network
        options = compiler_options(deterministic)
        self._layers = jax.jit(self._outputs, static_argnames=("names", "summary"), compiler_options=options)
        self._one_crop = jax.jit(self._log_probabilities, compiler_options=options)

    def __call__(self, weights: Weights, views: Any, ten_crop: bool = False) -> jax.Array:
        """The logarithms (n, classes) of the probabilities, which are averaged over the crops."""
        places = crops(views.shape[1], self.network.image_size, ten_crop)
        total = reduce(jnp.logaddexp, (wait_on_cpu(self._one_crop(weights, views, crop)) for crop in places))
        return total - math.log(len(places)) if ten_crop else total

    def trace(self, weights: Weights, views: Any) -> jax.stages.Traced:
        """The program that a call runs. Compiling it ahead of time spares the first call that wait."""
        return self._one_crop.trace(weights, views, crops(views.shape[1], self.network.image_size)[0])

    def layers(
        self, weights: Weights, views: Any, names: tuple[str, ...], summary: Callable[..., Any] | None = None
    ) -> Any:
        """The named layers' outputs for the central crop, by name.

        `summary(network, outputs)` reduces them on the device, and its result is returned instead.
        """
        return wait_on_cpu(self._layers(weights, views, names=names, summary=summary))

    def inputs(self, views: jax.Array, crop: CropPlace | None = None) -> jax.Array:
        """What the network reads. The crop's place is an argument, so that all ten share a program."""
        size = self.network.image_size
        top, left, mirrored = crop or crops(views.shape[1], size)[0]
        pixels = lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(views, top, size, 1), left, size, 2)
        pixels = jnp.where(mirrored, pixels[:, :, ::-1], pixels)
        return normalise(pixels, self.preprocessing).astype(self.precision)

    def _log_probabilities(self, weights: Weights, views: jax.Array, crop: CropPlace) -> jax.Array:
        return log_probabilities(self.sharded.apply(weights, self.inputs(views, crop))[0], self.network)

    def _outputs(
        self, weights: Weights, views: jax.Array, names: tuple[str, ...], summary: Callable[..., Any] | None
    ) -> Any:
        x, last, outputs = self.inputs(views), None, {}
        for name in (node.name for node in self.network.nodes if node.name in names):
            x, last = self.sharded.apply(weights, x, after=last, until=name)[0], name
            outputs[name] = x
        return summary(self.network, outputs) if summary else outputs
