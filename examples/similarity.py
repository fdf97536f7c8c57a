"""FedRBN with another similarity: python examples/similarity.py

From the command line, it is `--method examples/similarity.py:Wasserstein`.
"""

import torch
from torch import Tensor

from fedrbn_ray import api


class Wasserstein(api.FedRBN):
    """Users are alike if the Gaussians in their clean BN are near, in 2-Wasserstein distance."""

    def bn_similarity(
        self, server: api.ServerRound, sources: dict[str, Tensor], targets: dict[str, Tensor]
    ) -> Tensor:
        def gaussians(users: dict[str, Tensor], layer: str) -> Tensor:
            means, variances = users[f"{layer}.clean_mean"], users[f"{layer}.clean_var"]
            return torch.cat([means, variances.sqrt()], dim=1)  # A row for each user.

        distances = [
            torch.cdist(gaussians(targets, layer), gaussians(sources, layer))
            for layer in server.bn_layers
        ]
        return -torch.stack(distances).mean(dim=0)  # FedRBN takes its softmax, at `temperature`.


if __name__ == "__main__":
    space = {"method": ["fedrbn", Wasserstein]}
    run = api.sweep(space, rounds=6, warmup_rounds=2, max_train=400, backend="local")
    print(run.results[["method", "ra", "sa"]])
