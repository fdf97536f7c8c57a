"""A setting's value, and an attack, as tables and messages write them."""

import re
from collections.abc import Mapping
from typing import Any

from fedrbn_ray.config.attack import REACH, Attack
from fedrbn_ray.config.schema import IN_PIXELS

_ATTACKS = {
    "fgsm": "FGSM",
    "pgd": "PGD-{:.0f}",
    "cw": "CW-{:.0f}",
    "square": "Square-{:.0f}",
    "transfer": "PGD-{:.0f}",
    "autoattack": "AutoAttack",
    "nearest": "nearest classes",
}


def value_text(name: str, value: Any) -> str:
    if (
        name in IN_PIXELS
        and isinstance(value, float)
        and round(value, 4) != value
        and (levels := round(value * 255, 9)) % 1 == 0
    ):
        return f"{levels:g}/255"
    if value is None:
        return "-"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def attack_text(row: Mapping[str, Any]) -> str:
    """Names a row of evaluations.csv, as in `PGD-100 (step 0.025ε) ×5 at ε=8/255`."""
    if row["attack"] == "corruptions":
        return f"{row['corruption']} at severity {value_text('', row['severity'])}"
    kind = row["attack"].removesuffix("-l2")
    name: str = _ATTACKS[kind].format(row["steps"]) if kind in _ATTACKS else kind
    name = f"L2 {name}" if row["norm"] == "L2" else name
    if kind in ("pgd", "cw", "transfer") and row["epsilon"]:
        start = ", no random start" if row.get("attack_start") == "none" else ""
        name += f" (step {row['step_size'] / row['epsilon']:.3g}ε{start})"
    restarts = f" ×{row['restarts']}" if row["restarts"] > 1 else ""
    epsilon = value_text("epsilon" if row["norm"] == "Linf" else "", row["epsilon"])
    released = ", released" if row["threat_model"] == "released" else ""
    source = f", transferred from {row['source']}" if kind == "transfer" else ""
    return f"{name}{restarts} at ε={epsilon}{released}{source}"


def scoring_text(attack: Attack) -> str:
    """Names a run's own attack, and leaves out the step size if it is the paper's."""
    assert attack.steps
    text = attack_text(attack.row() | {"attack_start": attack.start, "threat_model": ""})
    usual = (
        attack.step_size == REACH[attack.norm.lower()] * attack.epsilon / attack.steps
        and attack.start == "random"
    )
    return re.sub(r" \(.*\)", "", text) if usual else text
