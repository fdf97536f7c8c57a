"""What a trial will cost, before it runs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fedrbn_ray.backends.failures import explain
from fedrbn_ray.config.catalogue import METHODS, PAPER_METHODS
from fedrbn_ray.datasets.users import User
from fedrbn_ray.experiments.dry_step import DrySteps
from fedrbn_ray.federated.cost import round_cost
from fedrbn_ray.federated.reports import RoundCost
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.base import Passes
from fedrbn_ray.models.quirks import ModelQuirks


class Costs:
    """Tries each variant of a method once."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, list[Passes]] = {}
        self.guessed: dict[str, str] = {}  # Why a method's estimate is a guess, if it is.

    def __call__(self, spec: TrialSpec, users: Sequence[User], forward_macs: int) -> RoundCost:
        def with_steps(steps: int) -> TrialSpec:
            return replace(spec, settings=spec.settings.model_copy(update={"attack_steps": steps}))

        alike = [replace(user, budget=None) for user in users]
        budgets = {user.budget for user in users}
        by_budget = {k: self._of_roles(with_steps(k), alike)[1] for k in budgets if k}
        passes = self._of_roles(spec, alike)
        return round_cost(spec.settings, users, passes, forward_macs, by_budget)

    def _of_roles(self, spec: TrialSpec, users: Sequence[User]) -> list[Passes]:
        settings, roles = spec.settings, {user.at for user in users}
        if settings.method in PAPER_METHODS:
            return [spec.method._passes(at, calibrate=True in roles) for at in (False, True)]
        if settings.method in METHODS:  # Its passes are the same on any network.
            settings = settings.model_copy(update={"model": "small", "image_size": 8})
            quirks = ModelQuirks(spec.quirks.normalization)
            spec = TrialSpec.of(settings, spec.num_classes, quirks=quirks)
        key = frozenset(roles), repr(settings.model_copy(update={"seed": 0}))
        if key not in self._passes:
            tried = DrySteps(spec, users)
            self._passes[key] = tried.passes
            if tried.error:
                cause = f"on made-up images it raised {explain(tried.error)}"
                self.guessed[settings.method] = cause
        return self._passes[key]
