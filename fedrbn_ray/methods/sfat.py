"""SFAT (Zhu et al. 2023): the users with the lowest adversarial loss count for more."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.views import ServerRound, Step, Updates, UserInfo, UserRound
from fedrbn_ray.models.arrays import Tensors


class SFAT(Method):
    factor: PositiveFloat = 1.4  # The paper's (1 + α)/(1 − α).
    k: PositiveInt = 1
    local_bn: bool = False
    # By the round before, the weights are known in time for the actors' sums.
    rank: Literal["previous", "current"] = "previous"

    def __init__(self) -> None:
        self.needs_models = self.rank == "current"
        self._batch_losses: list[Tensor] = []

    def aggregation_weights(self, users: Sequence[UserInfo]) -> Sequence[float]:
        weights = super().aggregation_weights(users)
        if self.rank == "current":
            return weights
        return self._boosted(weights, (user.losses.get("adv") for user in users))

    def at_loss(self, step: Step) -> Tensor | None:
        loss = super().at_loss(step)
        assert loss is not None
        ranked = step._losses["adv"] if self.settings.at_loss == "mixed" else loss.detach()
        self._batch_losses.append(ranked * len(step.y))
        return loss

    def end_user_round(self, user_round: UserRound) -> Tensors | None:
        """Returns the last epoch's summed loss over its number of batches, as the authors do."""
        if not (self.rank == "current" and self._batch_losses):
            return None
        last_epoch = self._batch_losses[-user_round.steps // user_round.epochs :]
        batches = math.ceil(user_round.user.images / self.settings.batch_size)
        return {"loss": torch.stack(last_epoch).sum() / batches}

    def aggregate(self, server: ServerRound, updates: Updates) -> Tensors:
        if self.rank == "previous" or server.round == 1:
            return super().aggregate(server, updates)
        losses = (float(sent["loss"]) if sent else None for sent in updates.extras)
        weights = torch.tensor(self._boosted(updates.weights, losses), dtype=torch.float64)
        shares = list(zip(weights / weights.sum(), updates.models, strict=True))
        mean = {
            name: sum((share * model[name].double() for share, model in shares), torch.tensor(0))
            for name in updates.mean
        }
        boosted = replace(updates, weights=[float(share) for share, _ in shares], mean=mean)
        return super().aggregate(server, boosted)

    def _boosted(self, weights: Sequence[float], losses: Iterable[float | None]) -> list[float]:
        ranked = sorted((loss, place) for place, loss in enumerate(losses) if loss is not None)
        lowest = {place for _, place in ranked[: self.k]}
        return [w * (self.factor if place in lowest else 1) for place, w in enumerate(weights)]
