"""What a trial will cost, before it runs."""

from collections.abc import Hashable, Sequence

from fedrbn_ray.backends.failures import explain
from fedrbn_ray.config.catalogue import PAPER_METHODS
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.users import User
from fedrbn_ray.experiments.dry_step import DrySteps
from fedrbn_ray.federated.cost import RoundCost, round_cost
from fedrbn_ray.federated.model_checks import ModelFacts, model_facts
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.base import Method, Passes
from fedrbn_ray.utils.errors import InputError


class Costs:
    """Tries each model, and each variant of a method, once."""

    def __init__(self, num_classes: int) -> None:
        self._num_classes = num_classes
        self._models: dict[str, ModelFacts] = {}
        self._passes: dict[Hashable, list[Passes]] = {}
        self.guessed: dict[str, str] = {}  # Why a method's estimate is a guess, if it is.

    def __call__(
        self, method: Method, settings: Settings, users: Sequence[User]
    ) -> tuple[RoundCost, int]:
        """The cost of a round, and the size of the weights."""
        spec, roles = TrialSpec.of(settings, self._num_classes), {user.at for user in users}
        if settings.model not in self._models:
            self._models[settings.model] = model_facts(spec, self._num_classes)
        facts = self._models[settings.model]
        if (method.local_bn or method.dual_bn) and not facts.has_bn:
            raise InputError(
                f"{settings.method} works through BatchNorm, and the model {settings.model} has "
                "none; choose a method that needs none, such as fatavg, fatprox or trades"
            )
        if settings.method in PAPER_METHODS:
            passes = [method._passes(at, calibrate=True in roles) for at in (False, True)]
        else:
            key = frozenset(roles), repr(settings.model_copy(update={"seed": 0}))
            if key not in self._passes:
                tried = DrySteps(spec, users, self._num_classes)
                self._passes[key] = tried.passes
                if tried.error:
                    cause = f"on made-up images it raised {explain(tried.error)}"
                    self.guessed[settings.method] = cause
            passes = self._passes[key]
        return round_cost(settings, users, passes, facts.forward_macs), facts.weight_bytes
