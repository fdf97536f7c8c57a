"""What `evaluate` and `export` can be asked for."""

from collections.abc import Set
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedrbn_ray.config.attack import USUAL_EPSILON, Attack, in_norm, scoring_attack
from fedrbn_ray.config.catalogue import ATTACKS, CORRUPTIONS
from fedrbn_ray.config.schema import (
    REFERENCE,
    Norm,
    Schema,
    Settings,
    Start,
    TestBN,
    ThreatModel,
    beyond_pixels,
    setting,
)
from fedrbn_ray.config.values import SEVERAL, CountOrAll, Real, Whole, one_of
from fedrbn_ray.utils.errors import InputError

HUGE_EPSILON = 1.0  # Any image may become any other.
_STEPS, _CW_STEPS, _QUERIES = 20, 30, 1000
_PGDS = {"pgd", "cw", "pgd-l2", "transfer"}
_READERS: dict[str, Set[str]] = {
    "steps": _PGDS,
    "step_size": _PGDS,
    "attack_start": _PGDS,
    "queries": {"square"},
    "restarts": {*_PGDS, "square"},
    "epsilon": {*ATTACKS, "own"} - {"corruptions"},
    "norm": {*ATTACKS, "own"} - {"corruptions", "pgd-l2"},
    **dict.fromkeys(("source_user", "source_trial", "source_run"), frozenset({"transfer"})),
    **dict.fromkeys(("corruption", "severity"), frozenset({"corruptions"})),
}


def pgd(epsilon: float, steps: int, restarts: int = 1, name: str = "pgd") -> Attack:
    """Returns PGD with steps that can cross the ball from any start, as Madry et al. advise."""
    return Attack(name, epsilon, steps, 2.5 * epsilon / steps, restarts)


class Choice(Schema):
    """Which models of a stored run."""

    trial: str | None = setting("run", None, "a sweep's trials, by name (default: all)")
    test_bn: TestBN | None = setting(
        "run", None, "the BN statistics: adv, adv-uniform or clean (default: the run's)"
    )
    model: str | None = setting(
        "run", None, "module:factory, if the run's own model has moved (default: the run's)"
    )


class Evaluation(Choice):
    data: str | None = setting("run", None, "the data, if it has moved (default: the run's)")
    attack: Annotated[tuple[Annotated[str, one_of("attack", ATTACKS, REFERENCE)], ...], SEVERAL] = (
        setting("attack", "pgd", f"{', '.join(ATTACKS)}, file.py:name, or several", min_length=1)
    )
    norm: Norm | None = setting("attack", None, "linf or l2 (default: the run's)")
    epsilon: Annotated[tuple[Annotated[Real, Field(gt=0)], ...], SEVERAL] | None = setting(
        "attack",
        None,
        "the radius, or several (default: the run's; in another norm 8/255 or 0.5)",
    )
    steps: Whole | None = setting(
        "attack",
        None,
        f"PGD's steps (default: the run's; {_CW_STEPS} for cw, {_STEPS} in another norm)",
        ge=1,
    )
    step_size: Real | None = setting(
        "attack",
        None,
        "PGD's step size (default: 2.5 epsilon/steps, or the run's if --steps is not given)",
        gt=0,
    )
    attack_start: Start | None = setting(
        "attack",
        None,
        "PGD's start: random or none (default: the run's, or random with --restarts)",
    )
    queries: Whole = setting("attack", _QUERIES, "queries of the Square attack", ge=1)
    restarts: Whole = setting(
        "attack", 1, "random starts, all of which an image must survive", ge=1
    )
    source_user: Whole | None = setting(
        "attack",
        None,
        "whose model transfer's images are made on (default: the next user's, or in another "
        "trial the same user's)",
        ge=0,
    )
    source_trial: str | None = setting(
        "attack",
        None,
        "the trial of transfer's source model (default: the one that is attacked)",
        min_length=1,
    )
    source_run: str | None = setting(
        "attack", None, "the run of transfer's source trial (default: this one)", min_length=1
    )
    corruption: (
        Annotated[tuple[Annotated[str, one_of("corruption", CORRUPTIONS)], ...], SEVERAL] | None
    ) = setting("attack", None, f"{', '.join(CORRUPTIONS)}, or several (default: all)")
    severity: Annotated[tuple[Annotated[Whole, Field(ge=1, le=5)], ...], SEVERAL] | None = setting(
        "attack", None, "the corruptions' severity: 1 to 5, or several (default: all)"
    )
    threat_model: ThreatModel | None = setting(
        "attack", None, "pixel or released (default: the run's)"
    )
    test_samples: CountOrAll = setting(
        "attack", "all", "attack only each user's first N test images, or all"
    )
    check_samples: Whole = setting(
        "attack",
        256,
        "images, over all users, for RA against epsilon and the checks for masked gradients",
        ge=0,
    )

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        kinds = {name if name in ATTACKS else "own" for name in self.attack}
        for name, readers in _READERS.items():
            if name in self.model_fields_set and not readers & kinds:
                raise ValueError(f"{name} has no effect on {' or '.join(self.attack)}")
        if self.restarts > 1 and self.attack_start == "none":
            raise ValueError("restarts need a random start, or they would all be the same")
        if self.epsilon and "pgd-l2" in self.attack and len(set(self.attack) - {"corruptions"}) > 1:
            raise ValueError("epsilon means another thing to pgd-l2, so run that attack by itself")
        return self

    def attacks(self, run: Settings, source: str | None = None) -> list[Attack]:
        attacks = []
        for name in dict.fromkeys(name for name in self.attack if name != "corruptions"):
            norm = "l2" if name == "pgd-l2" else self.norm or run.norm
            own = scoring_attack(run.model_dump()).epsilon
            for epsilon in self.epsilon or [own if norm == run.norm else USUAL_EPSILON[norm]]:
                for key, length in {"epsilon": epsilon, "step_size": self.step_size}.items():
                    if norm == "linf" and (problem := beyond_pixels(length)):
                        raise InputError(f"{key} {problem}")
                attack = self._attack(kind := name.removesuffix("-l2"), epsilon, norm, run)
                source_text = source if name == "transfer" else None
                attacks.append(attack._replace(name=in_norm(kind, norm), source=source_text))
        return attacks + [
            Attack("corruptions", 0, corruption=corruption, severity=severity)
            for corruption in self.corruption or CORRUPTIONS
            for severity in self.severity or range(1, 6)
            if "corruptions" in self.attack
        ]

    def _attack(self, name: str, epsilon: float, norm: str, run: Settings) -> Attack:
        if name == "autoattack" or name not in ATTACKS:
            return Attack(name, epsilon)
        if name == "fgsm":
            return Attack(name, epsilon, 1, epsilon)
        if name == "square":
            if norm != "linf":
                raise InputError("square is an attack in linf, so pass --norm linf")
            return Attack(name, epsilon, self.queries, None, self.restarts)
        attack = pgd(epsilon, self.steps or _STEPS, self.restarts, name)
        if norm == run.norm and not self.steps:  # With the steps of the run's own attack.
            own = scoring_attack(run.model_dump(), epsilon)
            steps = _CW_STEPS if name == "cw" and own.kind != "cw" else own.steps
            attack = attack._replace(steps=steps, step_size=own.step_size)
        start = self.attack_start or ("random" if self.restarts > 1 else run.attack_start)
        return attack._replace(step_size=self.step_size or attack.step_size, start=start)
