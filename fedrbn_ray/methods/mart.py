"""MART (Wang et al. 2020) as the AT users' loss."""

import math

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.divergence import kl
from fedrbn_ray.methods.views import Step


class MART(Method):
    beta: NonNegativeFloat = 6
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        """CE(adv) − log(1 − max_{k≠y} p_adv,k) + β·KL(p_clean ‖ p_adv)·(1 − p_clean,y)"""
        attacked, y = self.attack(step), step.y[:, None]
        clean, adv = step.f(step.x, "clean"), step.f(attacked, "adv")
        rival = adv.scatter(1, y, -math.inf).argmax(1, keepdim=True)
        # From the logits, since 1 − p rounds to 0 where the network is confidently wrong.
        margin = (adv.logsumexp(1) - adv.scatter(1, rival, -math.inf).logsumexp(1)).mean()
        divergence = (kl(clean, adv) * (1 - clean.softmax(1).gather(1, y)[:, 0])).mean()
        entropy = cross_entropy(adv, step.y)
        step.log(adv=entropy, margin=margin, kl=divergence)
        return entropy + margin + self.beta * divergence
