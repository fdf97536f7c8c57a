"""SFAT (Zhu et al. 2023): the users with the lowest adversarial loss count for more."""

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.views import UserInfo


class SFAT(Method):
    factor: PositiveFloat = 1.4  # The paper's (1 + α)/(1 − α).
    k: PositiveInt = 1
    local_bn: bool = False

    def aggregation_weights(self, users: Sequence[UserInfo]) -> list[float]:
        ranked = sorted((user.losses["adv"], user.id) for user in users if "adv" in user.losses)
        lowest = {user for _, user in ranked[: self.k]}
        return [user.images * (self.factor if user.id in lowest else 1) for user in users]
