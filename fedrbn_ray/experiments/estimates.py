"""What a trial will cost, before it runs."""

from collections.abc import Hashable, Sequence

from fedrbn_ray.backends.failures import explain
from fedrbn_ray.config.catalogue import PAPER_METHODS
from fedrbn_ray.datasets.users import User
from fedrbn_ray.experiments.dry_step import DrySteps
from fedrbn_ray.federated.cost import RoundCost, round_cost
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.base import Passes


class Costs:
    """Tries each variant of a method once."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, list[Passes]] = {}
        self.guessed: dict[str, str] = {}  # Why a method's estimate is a guess, if it is.

    def __call__(self, spec: TrialSpec, users: Sequence[User], forward_macs: int) -> RoundCost:
        settings, method, roles = spec.settings, spec.method, {user.at for user in users}
        if settings.method in PAPER_METHODS:
            passes = [method._passes(at, calibrate=True in roles) for at in (False, True)]
        else:
            key = frozenset(roles), repr(settings.model_copy(update={"seed": 0}))
            if key not in self._passes:
                tried = DrySteps(spec, users)
                self._passes[key] = tried.passes
                if tried.error:
                    cause = f"on made-up images it raised {explain(tried.error)}"
                    self.guessed[settings.method] = cause
            passes = self._passes[key]
        return round_cost(settings, users, passes, forward_macs)
