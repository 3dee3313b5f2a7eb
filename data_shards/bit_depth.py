"""Scaling samples of any bit depth to 8 bits."""

import numpy as np

_MIN_FLOAT_COUNT = 16
"""Floats whose maximum is below this are intensities, and would be almost black if read as sensor counts."""


def scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale all channels by one factor, which preserves the colours. Negative values and NaN become 0.

    Pillow's conversion clips at 255, which turns 16-bit images white and float images black.
    """
    if samples.dtype == np.uint8:
        return samples
    maximum = samples.max(initial=0, where=np.isfinite(samples)).item()
    samples = np.nan_to_num(samples).clip(0, maximum)
    if samples.dtype.kind == "f" and maximum < _MIN_FLOAT_COUNT:
        return (255 * samples.astype(np.float32) / max(maximum, 1)).round().astype(np.uint8)
    # Instruments store 8 to 12 bits in 16. Scaled by the full 16-bit range, such images would be black.
    bit_count = int(maximum).bit_length()
    shift = 8 if 12 < bit_count <= 16 else max(bit_count - 8, 0)
    return (samples // 2**shift).astype(np.uint8)
