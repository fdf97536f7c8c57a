"""AutoAttack (Croce and Hein 2020), from the pyautoattack package."""

import logging
import re
from dataclasses import dataclass
from logging.handlers import BufferingHandler

from torch import Tensor
from torch.nn.functional import pad

from fedrbn_ray.attacks.slices import Function

_TARGETS = 9
# The DLR loss, which no scale of the logits weakens, needs four. So others are made up, far below.
_LEAST_CLASSES, _FAR_BELOW = 4, -1e9


@dataclass(frozen=True)
class AutoAttack:
    epsilon: float
    seed: int
    warnings: set[str]  # Gains those of its own checks.
    version: str  # `standard`, or `rand` for a random model.
    norm: str = "Linf"

    def __call__(self, f: Function, x: Tensor, y: Tensor) -> Tensor:
        import pyautoattack

        def model(images: Tensor) -> Tensor:
            """The package takes views of images and gradients, which need the usual layout."""
            images = images.clone()
            if images.requires_grad:
                images.register_hook(Tensor.contiguous)
            return pad(f(images), (0, max(0, _LEAST_CLASSES - classes)), value=_FAR_BELOW)

        x, classes = x.contiguous(), f(x[:1]).shape[1]
        attack = pyautoattack.AutoAttack(
            model,
            eps=self.epsilon,
            seed=self.seed,
            device=x.device,
            version=self.version,
            norm=self.norm,
        )
        attack.apgd_targeted.n_target_classes = min(_TARGETS, classes - 1)
        attack.fab.n_target_classes = min(_TARGETS, classes - 1)
        log = BufferingHandler(2**20)
        log.setLevel(logging.WARNING)
        attack.logger.addHandler(log)
        try:
            attacked: Tensor = attack.run_standard_evaluation(x, y, batch_size=len(x))[0]
        finally:
            attack.logger.removeHandler(log)
        for record in log.buffer:  # Its first sentence, less the figures of this one batch.
            text = re.split(r"! |\. ", record.getMessage())[0]
            self.warnings.add("AutoAttack: " + re.sub(r" of [\d.]+%| \d+(?= points)", "", text))
        return attacked
