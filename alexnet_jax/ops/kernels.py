"""The sets of kernels, and the one place that chooses among them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp

from alexnet_jax.ops import cpu, gpu, pooling, reference


@dataclass(frozen=True)
class Kernels:
    """Ways to compute the layers that cost most. Each takes what its namesake in `reference` takes."""

    order: str  # of a feature map's axes
    convolve: Callable[..., jax.Array] = field(repr=False)
    max_pool: Callable[..., jax.Array] = field(repr=False)
    lrn: Callable[..., jax.Array] = field(repr=False)

    @property
    def rows(self) -> int:
        """The axis of a map's rows. Its columns follow."""
        return self.order.index("H")

    def enter(self, maps: jax.Array) -> jax.Array:
        """From NHWC. XLA cancels this against the `leave` of the layer before."""
        return jnp.moveaxis(maps, 0, self.order.index("N")) if maps.ndim == 4 else maps

    def leave(self, maps: jax.Array) -> jax.Array:
        return jnp.moveaxis(maps, self.order.index("N"), 0) if maps.ndim == 4 else maps


REFERENCE = Kernels("NHWC", reference.convolve, reference.max_pool, reference.lrn)
GPU = Kernels("NHWC", gpu.convolve, pooling.max_pool, gpu.lrn)
CPU = Kernels("HWNC", cpu.convolve, pooling.max_pool, cpu.lrn)
CPU_FEW_IMAGES = replace(CPU, order="NHWC", convolve=reference.convolve)
FEW_IMAGES = 16  # with fewer, transforming the filters costs more than it saves


def choose_kernels(inference_batch: int | None = None) -> Kernels:
    """The back end's kernels. In training they never depend on the batch size, so that meshes round alike."""
    if jax.default_backend() != "cpu":
        return GPU
    return CPU_FEW_IMAGES if inference_batch is not None and inference_batch < FEW_IMAGES else CPU
