"""Lies about the BN statistics that others predict with, from users who train honestly."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.views import UserInfo
from fedrbn_ray.models.arrays import Tensors
from fedrbn_ray.models.dual_bn import bn_layers
from fedrbn_ray.poisoning.base import Coalition, Poisoning


class BNStatistics(Poisoning):
    scale = 2  # In standard deviations of the layer's input.

    def statistics(self, coalition: Coalition, user: UserInfo) -> Tensors:
        """Raises every mean, so that fewer ReLUs fire."""
        true = coalition.statistics(user)
        return {
            f"{n}_mean": true[f"{n}_mean"] + self.scale * true[f"{n}_var"].sqrt()
            for n in _tested(true)
        }


class BNMimic(BNStatistics):
    def statistics(self, coalition: Coalition, user: UserInfo) -> Tensors:
        """Also reports an ST user's BN_c, which draws that user's cosine weights."""
        victims = [each for each in coalition.honest_users if not each.at] or [user]
        place = coalition.users.index(user) * len(victims) // len(coalition.users)
        copied = coalition.statistics(victims[place])
        clean = {name: copied[name] for name in copied if ".clean_" in name}
        return clean | super().statistics(coalition, user)


class BNAdaptive(BNStatistics):
    """All push each statistic far in the direction that raises the loss most. That moves a mean,
    a median and a clipped value alike as far as they can be moved."""

    _signs: Tensors | None = None

    def statistics(self, coalition: Coalition, user: UserInfo) -> Tensors:
        true, lies = coalition.statistics(user), {}
        self._signs = self._signs or _worst_signs(coalition, user)
        for name, (mean, deviation) in self._signs.items():
            lies[f"{name}_mean"] = (
                true[f"{name}_mean"] + self.scale * mean * true[f"{name}_var"].sqrt()
            )
            lies[f"{name}_var"] = true[f"{name}_var"] * (2 * self.scale * deviation).exp()
        return lies


def _tested(statistics: Tensors) -> list[str]:
    """Returns `<layer>.adv` for each layer, or `<layer>.clean` without dual BN."""
    kind = "adv" if any(name.endswith(".adv_mean") for name in statistics) else "clean"
    return [name.removesuffix("_mean") for name in statistics if name.endswith(f".{kind}_mean")]


def _worst_signs(coalition: Coalition, user: UserInfo) -> Tensors:
    """PGD on each layer's mean and log deviation, with this user's model and images."""
    model, (images, labels) = coalition.model(user), coalition.data(user)
    layers, errors = bn_layers(model), Tensors()
    for name in _tested(coalition.statistics(user)):
        layer = layers[
            min((n for n in layers if n.endswith(f".{name.rpartition('.')[0]}")), key=len)
        ]
        errors[name] = torch.zeros(2, layer.num_features, dtype=images.dtype, requires_grad=True)
        layer.register_forward_pre_hook(partial(_misnormalized, errors[name]))
    for _ in range(5 if errors else 0):
        batch = torch.randperm(len(labels))[:64]
        loss = cross_entropy(model(images[batch]), labels[batch])
        slopes = torch.autograd.grad(loss, [*errors.values()], materialize_grads=True)
        for error, slope in zip(errors.values(), slopes, strict=True):
            error.data.add_(0.04 * slope.sign()).clamp_(-0.1, 0.1)
    return {name: error.detach().sign() for name, error in errors.items()}


def _misnormalized(error: Tensor, layer: nn.BatchNorm1d, inputs: tuple[Tensor]) -> Tensor:
    """Returns the input that the layer turns into what it would give with that error."""
    assert layer.running_mean is not None and layer.running_var is not None
    (x,), mean = inputs, layer.running_mean
    centred = x.movedim(1, -1) - mean - error[0] * layer.running_var.sqrt()
    return (centred / error[1].exp() + mean).movedim(-1, 1)
