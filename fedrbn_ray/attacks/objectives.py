"""What attacks maximise, with gradients that a confident model cannot round to 0.

A step goes by the gradient's sign or direction. So a tiny gradient may be scaled up, image by
image, and in exact arithmetic the steps stay the same.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from fedrbn_ray.attacks.slices import Function, Sliced

# Larger ones keep their size, which matters where a batch's images share statistics.
_LEAST_GRADIENT = 1e-4


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p ‖ q) of each image."""
    p, q = p_logits.log_softmax(1), q_logits.log_softmax(1)
    return kl_div(q, p, reduction="none", log_target=True).sum(1)


def without(logits: Tensor, classes: Tensor) -> Tensor:
    """Returns the logits with each image's own class ruled out."""
    return logits.scatter(1, classes[:, None], -math.inf)


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """Returns each label's lead over the best other class."""
    return logits.gather(1, y[:, None])[:, 0] - without(logits, y).max(1).values


class Objective(ABC):
    @abstractmethod
    def __call__(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def direction(self, logits: Tensor) -> Tensor:
        """Returns the gradient with respect to the logits, with any tiny one scaled up."""


@dataclass(frozen=True)
class CrossEntropy(Objective):
    y: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        return cross_entropy(logits, self.y, reduction="sum")

    def direction(self, logits: Tensor) -> Tensor:
        """This is 1 − p_y times the gradient of logsumexp(z_others) − z_y."""
        y = self.y[:, None]
        size = (1 - logits.softmax(1).gather(1, y)).clamp_(min=_LEAST_GRADIENT)
        return without(logits, self.y).softmax(1).scatter_(1, y, -1).mul_(size)


@dataclass(frozen=True)
class Divergence(Objective):
    """KL(p ‖ q) from the clean prediction p, with `shift` added to the logits of both."""

    clean: Tensor
    shift: Tensor | float = 0

    def __call__(self, logits: Tensor) -> Tensor:
        return kl(self.clean + self.shift, logits + self.shift).sum()

    def direction(self, logits: Tensor) -> Tensor:
        """This is q − p. The top class's entry is 1 − 1 if both are sure, so the rest give it."""
        p, q = ((each + self.shift).log_softmax(1) for each in (self.clean, logits))
        top = p.argmax(1)
        p, q = without(p, top), without(q, top)
        largest = p.maximum(q).amax(1, keepdim=True)
        others = ((q - largest).exp() - (p - largest).exp()) * largest.exp().clamp(_LEAST_GRADIENT)
        return others.scatter(1, top[:, None], -others.sum(1, keepdim=True))


def input_gradient(f: Function, x: Tensor, y: Tensor, objective: Function | None = None) -> Tensor:
    """Returns the objective's gradient with respect to the images, up to each image's scale."""
    if isinstance(f, Sliced) and len(x) > f.images:
        return torch.cat([input_gradient(*part, y, objective) for part in f.parts(x)])
    objective = objective or CrossEntropy(y)
    with torch.enable_grad():
        logits = f(x := x.detach().requires_grad_())
        if isinstance(objective, Objective):
            # As `grad_outputs`, it would make torch import SymPy.
            return torch.autograd.grad((logits * objective.direction(logits.detach())).sum(), x)[0]
        return torch.autograd.grad(objective(logits), x)[0]
