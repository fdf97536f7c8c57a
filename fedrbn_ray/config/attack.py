"""An attack's parameters, and those of the attack behind a run's RA."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# By norm. PGD's steps add up to this many ε: the paper's, and enough to cross an L2 ball.
REACH = {"linf": 1.25, "l2": 2.5}
USUAL_EPSILON = {"linf": 8 / 255, "l2": 0.5}


def in_norm(name: str, norm: str) -> str:
    """Returns an attack's full name, such as `pgd-l2`."""
    return name if norm == "linf" else f"{name}-{norm}"


class Attack(NamedTuple):
    name: str
    epsilon: float
    steps: int | None = None
    step_size: float | None = None
    restarts: int = 1
    start: str = "random"
    source: str | None = None  # Whose model a transfer attack's images are made on.
    corruption: str | None = None
    severity: int | None = None

    @property
    def norm(self) -> str:
        return "none" if self.corruption else "L2" if self.name.endswith("-l2") else "Linf"

    @property
    def kind(self) -> str:
        return self.name.removesuffix("-l2")

    def row(self) -> dict[str, Any]:
        """By the columns of evaluations.csv."""
        row = self._asdict() | {"norm": self.norm}
        row["attack"], start = row.pop("name"), row.pop("start")
        return row | {"attack_start": "none" if self.kind in ("fgsm", "corruptions") else start}


def scoring_attack(settings: Mapping[str, Any], epsilon: float | None = None) -> Attack:
    """Returns the attack of validation and the test. Its steps grow in proportion to `epsilon`."""

    def chosen(name: str, in_training: str) -> Any:
        return settings[in_training if settings[name] == "same" else name]

    own, steps = chosen("eval_epsilon", "epsilon"), chosen("eval_attack_steps", "attack_steps")
    step_size, epsilon = (
        chosen("eval_step_size", "attack_step_size"),
        own if epsilon is None else epsilon,
    )
    if step_size == "auto":  # Training's, unless fewer steps would not reach the ball's edge.
        step_size = REACH[settings["norm"]] * epsilon / min(steps, settings["attack_steps"])
    elif own and epsilon != own:
        step_size *= epsilon / own
    return Attack(
        in_norm(settings["eval_attack"], settings["norm"]),
        epsilon,
        steps,
        step_size,
        start=settings["attack_start"],
    )
