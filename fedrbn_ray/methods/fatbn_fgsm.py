"""FATBN whose ST users attack half of each batch with one step. So it is not attack-free."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.fatbn import FATBN
from fedrbn_ray.methods.views import Step


class FATBNFGSM(FATBN):
    def st_loss(self, step: Step) -> Tensor:
        half = (len(step.y) + 1) // 2  # With all of the batch attacked, SA is lower.
        # From a uniform start, by 1.25·ε: the FGSM of Wong et al. 2020.
        fgsm = replace(step._pgd, steps=1, step_size=None)
        attacked = fgsm(step.f.fixed("adv"), step.x[:half], step.y[:half])
        mixed = cross_entropy(step.f(torch.cat([attacked, step.x[half:]]), "adv"), step.y)
        step.log(mixed=mixed)
        return mixed
