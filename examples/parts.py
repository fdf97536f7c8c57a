"""An aggregator, a metric and a test attack, which go with any method: python examples/parts.py

The attack needs `pip install foolbox`. From the command line, they are
`--aggregator examples/parts.py:median`, and so on.
"""

import torch
from foolbox.attacks.deepfool import LinfDeepFoolAttack
from foolbox.models.pytorch import PyTorchModel
from torch import Tensor, nn

from fedrbn_ray import api


def median(server: api.ServerRound, updates: api.Updates) -> dict[str, Tensor]:
    stacks = {name: torch.stack([own[name] for own in updates.models]) for name in server.shared}
    return {name: stack.nanmedian(dim=0).values for name, stack in stacks.items()}


def confidence(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        return float(model(images).softmax(1).amax(1).mean())


def deepfool(model: nn.Module, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    wrapped = PyTorchModel(model, bounds=(0, 1), device=images.device)
    _, clipped, _ = LinfDeepFoolAttack(steps=5)(wrapped, images, labels, epsilons=epsilon)
    return clipped


if __name__ == "__main__":
    run = api.train(aggregator=median, metric=confidence, rounds=6, max_test=50, backend="local")
    print(api.evaluate(run, deepfool, check_samples=0, backend="local")[["attack", "ra"]])
