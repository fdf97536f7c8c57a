"""From 16-bit files to 8-bit pixels. Scanners and cameras often fill only 10, 12 or 14 bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.utils.errors import InputError


def brightest(image: NDArray[Any]) -> int:
    """Returns the highest level of a 16-bit image's colours, and 0 for any other image."""
    return int(np.atleast_3d(image)[..., :3].max()) if image.dtype == np.uint16 else 0


def chosen_depth(levels: Mapping[str, Sequence[int]], asked: int | None) -> int:
    """Returns the bits that the whole data set uses, from each domain's `brightest` levels."""
    highest = max(max(each) for each in levels.values())
    if asked and highest:
        return asked
    depth = max(8, highest.bit_length())
    for domain, each in levels.items():
        usual = int(np.median([level for level in each if level] or highest))
        if depth > 8 and usual.bit_length() <= depth - 4:
            raise InputError(
                f"half of the 16-bit images of {domain} stay within {usual:,}, and would be nearly "
                f"black beside others that reach {highest:,}; pass --bit-depth "
                f"{max(8, usual.bit_length())} to clip those, or {depth} to keep all levels"
            )
    return depth


def eight_bits(levels: NDArray[np.uint16], depth: int) -> NDArray[np.uint8]:
    if depth == 16 and levels.ndim == 2:  # Stored runs' fingerprints depend on this rounding.
        return np.asarray(np.rint(levels / 65535 * 255), np.uint8)
    return np.asarray((levels >> (depth - 8)).clip(max=255), np.uint8)
