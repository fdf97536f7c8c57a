"""Your own method, swept beside FedRBN: python examples/own_method.py

From the command line, it is `--method examples/own_method.py:Pairing --method.strength 0.1`.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from fedrbn_ray import api


class Pairing(api.FedRBN):
    """FedRBN, in which AT users pull their attacked logits to their clean ones, and count more."""

    # Settings: an annotation and a default are all that they need.
    strength: float = 0.1
    at_weight: float = 2

    def at_loss(self, step: api.Step) -> Tensor:
        clean = step.f(step.x, "clean")
        adv = step.f(self.attack(step), "adv")
        entropy = (cross_entropy(clean, step.y) + cross_entropy(adv, step.y)) / 2
        pairing = mse_loss(adv, clean)
        step.log(entropy=entropy, pairing=pairing)
        return entropy + self.strength * pairing

    def aggregation_weights(self, users: Sequence[api.UserInfo]) -> list[float]:
        return [user.images * (self.at_weight if user.at else 1) for user in users]


if __name__ == "__main__":
    space = {"method": ["fedrbn", Pairing], "method.strength": [0.05, 0.5]}
    run = api.sweep(space, rounds=6, warmup_rounds=2, max_train=400)
    print(run.results[["method", "method.strength", "ra", "sa", "macs"]])
