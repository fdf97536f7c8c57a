"""From 16-bit files to 8-bit pixels. Scanners and cameras often fill only 10, 12 or 14 bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.utils.errors import InputError


def brightness(image: NDArray[Any]) -> tuple[int, int]:
    """Returns a 16-bit image's highest level, and that without its brightest hundredth, where a
    burnt-in label or a hot pixel would be. Any other image has 0 and 0."""
    if image.dtype != np.uint16:
        return 0, 0
    colours = np.atleast_3d(image)[..., :3]
    return max(1, int(colours.max())), int(np.quantile(colours, 0.99, method="lower"))


def chosen_depth(domains: Mapping[str, NDArray[Any]], asked: int | None) -> int | None:
    """Returns the bits that all 16-bit images use, if any, from each domain's `brightness` rows."""
    if not (highest := max(int(each.max()) for each in domains.values())) or asked:
        return asked if highest else None
    depth = _bits(highest)
    for domain, each in domains.items():
        usual = each[each[:, 0] > 0, 1]
        if (
            len(usual)
            and (dim := int(np.quantile(usual, 0.25))) < highest / 8
            and _bits(dim) < depth
        ):
            raise InputError(
                f"a quarter of the 16-bit images of {domain} hardly pass {dim:,}, and would be "
                f"nearly black beside pixels of {highest:,}; pass --bit-depth {_bits(dim)} to clip "
                f"those, or {depth} to keep all levels"
            )
    return depth


def _bits(level: int) -> int:
    return max(8, (level.bit_length() + 1) // 2 * 2)  # As sensors have them.


def eight_bits(levels: NDArray[np.uint16], depth: int) -> NDArray[np.uint8]:
    if depth == 16 and levels.ndim == 2:  # Stored runs' fingerprints depend on this rounding.
        return np.asarray(np.rint(levels / 65535 * 255), np.uint8)
    return np.asarray((levels >> (depth - 8)).clip(max=255), np.uint8)
