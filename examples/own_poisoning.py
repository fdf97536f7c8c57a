"""A poisoning attack of your own, against two aggregators: python examples/own_poisoning.py

From the command line, it is `--poisoning examples/own_poisoning.py:Noise`.
"""

import torch
from torch import Tensor

from fedrbn_ray import api


class Noise(api.Poisoning):
    scale = 10

    def updates(self, coalition: api.Coalition) -> Tensor:
        own = coalition.updates
        return own + self.scale * own.std() * torch.randn_like(own)


if __name__ == "__main__":
    space = {"poisoning": ["none", Noise], "aggregator": ["mean", "median"]}
    api.sweep(space, malicious_ratio=0.2, rounds=4, max_train=400, max_test=50, backend="local")
