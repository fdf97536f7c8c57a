"""An AT user's losses, as `--at-loss` names them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.attacks.objectives import Divergence, kl, without
from fedrbn_ray.methods.views import Step

_Attack = Callable[[Step], Tensor]


def mixed_loss(step: Step, attack: _Attack) -> Tensor:
    clean = cross_entropy(step.f(step.x, "clean"), step.y)
    adv = cross_entropy(step.f(attack(step), "adv"), step.y)
    step.log(clean=clean, adv=adv)
    return (clean + adv) / 2


def adversarial_loss(step: Step, attack: _Attack, dual_bn: bool) -> Tensor:
    if dual_bn:  # Or BN_c, by which users are compared, would stay as it began.
        with torch.no_grad():
            step.f(step.x, "clean")
    adv = cross_entropy(step.f(attack(step), "adv"), step.y)
    step.log(adv=adv)
    return adv


def trades_loss(step: Step, attack: _Attack, beta: float) -> Tensor:
    """CE(clean) + β·KL(p_clean ‖ p_adv)"""
    attacked = attack(step)
    logits, adv = step.f(step.x, "clean"), step.f(attacked, "adv")
    clean, divergence = cross_entropy(logits, step.y), kl(logits, adv).mean()
    step.log(clean=clean, kl=divergence, adv=cross_entropy(adv.detach(), step.y))
    return clean + beta * divergence


def trades_objective(step: Step) -> Callable[[Tensor], Tensor]:
    with torch.no_grad():
        return Divergence(step.f(step.x, "adv", "eval"))


def mart_loss(step: Step, attack: _Attack, beta: float) -> Tensor:
    """CE(adv) − log(1 − max_{k≠y} p_adv,k) + β·KL(p_clean ‖ p_adv)·(1 − p_clean,y)"""
    attacked, y = attack(step), step.y
    clean, adv = step.f(step.x, "clean"), step.f(attacked, "adv")
    rival = without(adv, y).argmax(1)
    # From the logits, since 1 − p rounds to 0 where the network is confidently wrong.
    margin = (adv.logsumexp(1) - without(adv, rival).logsumexp(1)).mean()
    divergence = (kl(clean, adv) * (1 - clean.softmax(1).gather(1, y[:, None])[:, 0])).mean()
    entropy = cross_entropy(adv, y)
    step.log(adv=entropy, margin=margin, kl=divergence)
    return entropy + margin + beta * divergence
