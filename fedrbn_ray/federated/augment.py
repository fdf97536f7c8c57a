"""The paper's augmentation of DomainNet's training images."""

import numpy as np
import torch
from torch import Tensor

_MOST_DEGREES = 30


def flip_and_rotate(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Each image by draws of its own. Rotation takes the nearest pixel, and fills with black."""
    # Late, since importing torchvision takes every actor seconds.
    from torchvision.transforms.v2.functional import horizontal_flip, rotate

    augmented = torch.empty_like(images)
    for place, image in enumerate(images):
        flipped = horizontal_flip(image) if rng.random() < 0.5 else image
        augmented[place] = rotate(flipped, rng.uniform(-_MOST_DEGREES, _MOST_DEGREES))
    return augmented
