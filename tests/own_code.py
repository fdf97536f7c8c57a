"""Methods and models as a user would write them, mistakes included."""

from __future__ import annotations

import copy
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedrbn_ray.api import FedRBN, Method
from fedrbn_ray.methods.sfat import SFAT


class Plain(Method):
    pass


class Fatbn(Method):
    pass


class Derived(FedRBN):
    pass


class Tunable(Method):
    beta: float = 2
    kind: Literal["a", "b"] = "a"
    count: int = 1
    on_: bool = False
    cache: dict

    def st_loss(self, step):
        return self.beta * cross_entropy(step.f(step.x), step.y)


class OwnHead(Method):
    def stays_local(self, name):
        return name.startswith("fc2.")


class Scheduled(FedRBN):
    reads = ("rounds",)


class Noisy(Method):
    def st_loss(self, step):
        step.kept["head"] = step.f.module.fc2.weight
        return super().st_loss(step) * (random.random() + np.random.rand() + torch.rand(()))


class Features(Method):
    def st_loss(self, step):
        seen = []
        with step.f.module.fc1.register_forward_hook(lambda *call: seen.append(call[2])):
            loss = super().st_loss(step)
        if step.y[0] == 0:
            step.log(rare=torch.tensor(3.0))
        return loss + seen[0].square().mean()


class Freezes(Method):
    def st_loss(self, step):
        step.f.module.conv1.requires_grad_(False)
        return super().st_loss(step)


class ByBackward(Method):
    """FGSM, as it is often written."""

    def target(self, step):
        return step.f.fixed("adv")

    def attack(self, step):
        x = step.x.clone().requires_grad_()
        cross_entropy(self.target(step)(x), step.y).backward()
        return (x + 0.1 * x.grad.sign()).detach()


class ByGrad(Method):
    def attack(self, step):
        x = step.x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(step.f.fixed("adv")(x), step.y), x)
        return (x + 0.1 * gradient.sign()).detach()


class Leaks(ByBackward):
    def target(self, step):
        return lambda x: step.f(x, "adv", "eval")


class Distils(Method):
    teacher = None

    def st_loss(self, step):
        if self.teacher is None:
            self.teacher, self.x = step.f.snapshot(), step.x
            self.logits = step.f(step.x, "clean", "eval").detach()
        step.log(drift=(self.teacher(self.x) - self.logits).abs().max())
        return super().st_loss(step)


class GoesAround(Method):
    def st_loss(self, step):
        return copy.deepcopy(step.f.module)(step.x).sum() + super().st_loss(step)


class SiloBN(Method):
    def stays_local(self, name):
        return "running_" in name


class Unpropagated(Method):
    local_bn = dual_bn = True


class ForgetsAdv(FedRBN):
    def at_loss(self, step):
        return cross_entropy(step.f(self.attack(step)), step.y)


@dataclass
class Resets(Method):
    beta: float = 2


class Misspelt(Method):
    def at_los(self, step): ...


class MisspeltSwitch(Method):
    localbn: bool = True


class Unreduced(Method):
    def st_loss(self, step):
        return step.f(step.x)


def noisy(num_classes):
    return nn.Sequential(no_bn(num_classes), AlwaysDrops())


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)


class Peeks(Method):
    def st_loss(self, step):
        return self.settings.lambda_ * super().st_loss(step)


class Shadows(Method):
    attack: str = "pgd"


class NoHook(Method):
    def train_step(self, step): ...


class WrongBN(Method):
    def at_loss(self, step):
        return step.f(step.x, "adversarial").sum()


class Negative(Method):
    def aggregation_weights(self, users):
        return [user.id - 1 for user in users]


class KeepsNumbers(Method):
    def st_loss(self, step):
        step.kept["count"] = 1
        return super().st_loss(step)


class HalfFedRBN(Method):
    propagates = True


class OwnLossAndWeights(Method):
    def at_loss(self, step):
        return cross_entropy(step.f(step.x), step.y)

    def aggregation_weights(self, users):
        return [1 + user.id for user in users]


class Median(Method):
    needs_models = True

    def aggregate(self, server, updates):
        models = updates.models
        return {name: torch.stack([m[name] for m in models]).median(0)[0] for name in models[0]}


class SlackHead(SFAT):
    def stays_local(self, name):
        return name.startswith("fc")


def in_float64(num_classes):
    layers = nn.Conv2d(3, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, num_classes)).double()


def lazy(num_classes):
    return nn.Sequential(nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(num_classes))


def no_bn(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, num_classes))


def probabilities(num_classes):
    return nn.Sequential(no_bn(num_classes), nn.Softmax(1))


def too_few(num_classes):
    return no_bn(num_classes - 1)


def other_size(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, num_classes))


def attention(num_classes):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(192, num_classes))


_LAYERS = nn.Sequential(nn.BatchNorm2d(3), no_bn(10))


def always_the_same(num_classes):
    return _LAYERS


class Masked(nn.Sequential):
    """Computes what it would anyway, but reverses its gradient."""

    def forward(self, x):
        return super().forward(2 * x.detach() - x)


def masked(num_classes):
    return Masked(nn.Flatten(), nn.Linear(3 * 16 * 16, num_classes))


def squashed(num_classes):
    return nn.Sequential(*masked(num_classes), nn.Tanh())


class Branching(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.bn, self.rest = nn.BatchNorm2d(3, track_running_stats=False), no_bn(num_classes)

    def forward(self, x):
        return self.rest(self.bn(x) if x.shape[1] == 3 else x)


class FailsInRound2(Method):
    def st_loss(self, step):
        if step.round == 2:
            step.kept["teacher"]
        return super().st_loss(step)


class NeedsRound2(Method):
    def st_loss(self, step):
        if step.round == 2:
            step.kept["scale"] = torch.ones(())
        return super().st_loss(step) * (step.kept["scale"] if step.round > 2 else 1)


class Stops(Method):
    def st_loss(self, step):
        if step.round == 3:
            breakpoint()
        return super().st_loss(step)


class _MisspeltBase(Method):
    def server_updates(self, server, aggregated): ...


class InheritsMisspelt(_MisspeltBase):
    pass


class NeverPropagates(Method):
    def bn_similarity(self, server, sources, targets): ...
