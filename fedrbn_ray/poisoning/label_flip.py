"""Label flipping, as in Yin et al. 2018: with ten classes, a label y becomes 9 − y."""

from torch import Tensor

from fedrbn_ray.poisoning.base import Poisoning


class LabelFlip(Poisoning):
    def batch(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return images, self.num_classes - 1 - labels
