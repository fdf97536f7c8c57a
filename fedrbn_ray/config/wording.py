"""A setting's value, and an attack, as tables and messages write them."""

from collections.abc import Mapping
from typing import Any

_ATTACKS = {
    "fgsm": "FGSM",
    "pgd": "PGD-{:.0f}",
    "pgd-l2": "L2 PGD-{:.0f}",
    "square": "Square-{:.0f}",
    "autoattack": "AutoAttack",
}


def value_text(name: str, value: Any) -> str:
    if name == "epsilon" and value and (levels := round(value * 255, 9)) % 1 == 0:
        return f"{levels:g}/255"
    if value is None:
        return "-"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def attack_text(row: Mapping[str, Any]) -> str:
    """Of a row of evaluations.csv, like `PGD-100 (step 0.025ε) ×5 at ε=8/255`."""
    name: str = _ATTACKS.get(row["attack"], row["attack"]).format(row["steps"])
    if row["attack"].startswith("pgd") and row["epsilon"]:
        name += f" (step {row['step_size'] / row['epsilon']:.3g}ε)"
    restarts = f" ×{row['restarts']}" if row["restarts"] > 1 else ""
    epsilon = value_text("epsilon" if row["norm"] == "Linf" else "", row["epsilon"])
    released = ", released" if row["threat_model"] == "released" else ""
    return f"{name}{restarts} at ε={epsilon}{released}"
