"""The common corruptions of ImageNet-C (Hendrycks and Dietterich 2019), from `imagecorruptions`."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrbn_ray.attacks.slices import Function

_LEAST_SIDE = 32  # The library's.
_OWN_GENERATOR = ("impulse_noise", "glass_blur")  # The others draw from NumPy's global one.


@dataclass(frozen=True)
class Corruption:
    name: str
    severity: int

    def __call__(self, f: Function, x: Tensor, y: Tensor) -> Tensor:
        images = (255 * x).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        corrupted = torch.from_numpy(np.stack([self._corrupt(image) for image in images]))
        return torch.empty_like(x).copy_(corrupted.permute(0, 3, 1, 2)) / 255

    def _corrupt(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        from imagecorruptions import corrupt

        # By the pixels, so that every model and seed meets the very same corrupted images.
        np.random.seed(seed := zlib.crc32(image.tobytes(), zlib.crc32(repr(self).encode())))
        own = {"seed": seed} if self.name in _OWN_GENERATOR else {}
        # Enlarging a small image would blur it, and shrinking it again would weaken the noise.
        side = len(image)
        margin = max(0, _LEAST_SIDE - side + 1) // 2
        padded = np.pad(image, [(margin, margin)] * 2 + [(0, 0)], "symmetric")
        corrupted: NDArray[np.uint8] = corrupt(padded, self.severity, self.name, **own)
        return corrupted[margin : margin + side, margin : margin + side]
