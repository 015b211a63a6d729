"""Pictures of more than 8 bits, whose files do not say which values are black and white."""

import numpy as np

type Levels = tuple[float, float]  # black and white

WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
NO_DATA = 1e30  # maps mark missing values with the largest float


def value_range(values: np.ndarray) -> Levels:
    """The least and the greatest of a picture's values: (height, width), or with 3 or 4 channels."""
    colours = values[..., :3] if values.ndim == 3 else values
    if colours.dtype.kind == "f":
        colours = colours[abs(colours) < NO_DATA]
    return (float(colours.min()), float(colours.max())) if colours.size else (0.0, 0.0)


def choose_levels(low: float, high: float) -> Levels:
    """Black and white for a data set whose values lie from `low` to `high`.

    A usual bit depth if the values span a quarter of it, since one more picture then seldom changes the choice.
    """
    white = next((white for white in WHITES if high <= white), high)
    if low >= 0 and (high - low >= white / 4 or high == low):
        return 0.0, float(white)
    return low, high if high > low else low + 1


def to_bytes(values: np.ndarray, levels: Levels | None) -> np.ndarray:
    """The values as uint8. Without `levels`, white is that of their type, or of the first type that holds them."""
    if values.ndim == 3 and values.shape[2] == 4:  # opacity has its type's range whatever the colours have
        return np.dstack([to_bytes(values[..., :3], levels), to_bytes(values[..., 3], None)])
    if levels is None and values.ndim == 3 and values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)  # as Pillow does
    whites = (1, 255, 65535) if values.dtype.kind == "f" else (65535,) if values.dtype.char == "H" else (255, 65535)
    values = np.nan_to_num(values.astype(np.float32))
    black, white = levels or (0, next((white for white in whites if values.max() <= white), values.max()))
    return ((values.clip(black, white) - black) / (white - black) * 255).round().astype(np.uint8)
