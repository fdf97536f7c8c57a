"""The coordinate-wise median (Yin et al. 2018) for the mean: python examples/median.py

From the command line, it is `--method examples/median.py:Median`.
"""

import torch
from torch import Tensor

from fedrbn_ray import api


class Median(api.Method):
    needs_models = True  # Otherwise only their sum reaches the server.

    def aggregate(self, server: api.ServerRound, updates: api.Updates) -> dict[str, Tensor]:
        median = {}
        for name in server.shared:
            ranked = torch.stack([model[name] for model in updates.models]).sort(dim=0).values
            median[name] = (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2
        gaps = [(median[name] - updates.mean[name]).abs().max() for name in server.parameter_names]
        server.log(gap=torch.stack(gaps).max())  # The column `server.gap` of rounds.csv.
        return median


if __name__ == "__main__":
    run = api.train(method=Median, rounds=6, max_train=400, backend="local")
    print(run.rounds[["round", "clean_loss", "server.gap"]])
