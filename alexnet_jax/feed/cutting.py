"""Cutting crops out of one device's pages, as `Crop.cut` does on the host.

`pages` is uint8 (pages, bytes), with images of any shape laid end to end, row by row. The other arrays have a value for
each example. No image crosses a page, so every index fits int32.
"""

import jax
import jax.numpy as jnp
from jax import lax

from alexnet_jax.data.crops import Box, averages_areas

UNROLLED_ROWS = 4  # of taps; more become a loop, to keep the program short


def windows(pages: jax.Array, page: jax.Array, offset: jax.Array, width: jax.Array, box: Box, size: int) -> jax.Array:
    """Crops of images that need no scaling: a slice for each row of pixels."""
    rows = box.crop_top[:, None] + jnp.arange(size, dtype=jnp.int32)
    starts = offset[:, None] + (rows * width[:, None] + box.crop_left[:, None]) * 3

    def row(page: jax.Array, start: jax.Array) -> jax.Array:
        return lax.dynamic_slice(pages, (page, start), (1, 3 * size), allow_negative_indices=False)

    return jax.vmap(jax.vmap(row, (None, 0)))(page, starts).reshape(-1, size, size, 3)


def resampled(
    pages: jax.Array, page: jax.Array, offset: jax.Array, width: jax.Array, box: Box, size: int, taps: int
) -> jax.Array:
    """Scaled crops, within a grey level of OpenCV's. Each pixel is a weighted sum of taps × taps stored ones."""
    areas = averages_areas(box)
    rows, row_weights = _taps(box.height, box.scaled_height, box.crop_top, areas, size, taps)
    columns, column_weights = _taps(box.width, box.scaled_width, box.crop_left, areas, size, taps)
    rows = offset[:, None] + (box.top[:, None] + rows) * width[:, None] * 3
    columns = (box.left[:, None] + columns) * 3
    # Or their divisions would be fused into the gathers, and repeated for every pixel.
    rows, row_weights, columns, column_weights = lax.optimization_barrier((rows, row_weights, columns, column_weights))

    def add_row(total: jax.Array, tap: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        row, row_weight = (values[:, :, None, None] for values in tap)
        line = jnp.zeros_like(total)
        for column, weight in zip(columns[:, :, None, :, None], column_weights[:, :, None, :, None], strict=True):
            at = pages.at[page[:, None, None, None], row + column + jnp.arange(3, dtype=jnp.int32)]
            line += weight * at.get(mode="promise_in_bounds", wrap_negative_indices=False).astype(jnp.float32)
        return total + row_weight * line, None

    half = jnp.full((len(page), size, size, 3), 0.5, jnp.float32)  # for rounding
    return lax.scan(add_row, half, (rows, row_weights), unroll=taps <= UNROLLED_ROWS)[0].astype(jnp.uint8)


def _taps(
    length: jax.Array, scaled: jax.Array, start: jax.Array, areas: jax.Array, size: int, taps: int
) -> tuple[jax.Array, jax.Array]:
    """Along one axis, the stored pixels behind each pixel of the crop, and their weights: both (taps, n, size).

    On a line of length × scaled units, a stored pixel is `scaled` units wide and a new one `length`. A stored pixel's
    weight is its overlap with a window about the new one's centre. A window as wide as the new pixel averages areas;
    one as wide as a stored pixel interpolates linearly. Half units keep all of this in integers.
    """
    length, scaled, start, areas = (values[:, None] for values in (length, scaled, start, areas))
    centre = (2 * (start + jnp.arange(size, dtype=jnp.int32)) + 1) * length
    reach, pixel = jnp.where(areas, length, scaled), 2 * scaled
    stored = (centre - reach) // pixel + jnp.arange(taps, dtype=jnp.int32)[:, None, None]
    overlap = jnp.minimum(centre + reach, (stored + 1) * pixel) - jnp.maximum(centre - reach, stored * pixel)
    return stored.clip(0, length - 1), overlap.clip(0).astype(jnp.float32) / (2 * reach).astype(jnp.float32)
