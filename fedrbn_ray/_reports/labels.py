"""The paper's words for methods and settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedrbn_ray._reports.cells import AT_SETTING, STUDY, Cell, varied
from fedrbn_ray._settings.schema import OWN

_METHODS = {
    "fedrbn": "FedRBN",
    "fatavg-dbn": "FATAvg+DBN",
    "fatbn": "FATBN",
    "fatavg": "FATAvg",
    "fatprox": "FATProx",
    "fedrob": "FedRob",
    "trades": "TRADES",
    "mart": "MART",
    "sfat": "SFAT",
    "calfat": "CalFAT",
    "fatbn-fgsm": "FATBN+FGSM",
}
_ATTACKS = {
    "fgsm": "FGSM",
    "pgd": "PGD-{:.0f}",
    "pgd-l2": "L2 PGD-{:.0f}",
    "square": "Square-{:.0f}",
    "autoattack": "AutoAttack",
}
_SYMBOLS = {"lambda": "λ", "temperature": "T", "epsilon": "ε", "prox_mu": "μ"}


def value_text(name: str, value: Any) -> str:
    if name == "epsilon" and value and (levels := round(value * 255, 9)) % 1 == 0:
        return f"{levels:g}/255"
    return (
        "-" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")
    )


def macs_text(macs: float) -> str:
    exponent = max(3, (len(str(round(macs))) - 1) // 3 * 3)
    return f"{macs / 10**exponent:.2f}e{exponent}"


def setting_texts(cell: Cell, names: Collection[str]) -> list[str]:
    return [
        f"{_SYMBOLS.get(name, name.removeprefix(OWN))}={value_text(name, value)}"
        for name, value in cell.settings.items()
        if name in names and value is not None
    ]


def variant_names(cells: Sequence[Cell], besides: Collection[str] = ()) -> dict[Cell, str]:
    """The method, and whatever else tells the cells apart, other than who is AT."""
    names = {"lambda", *varied(cells)} - set(besides)
    return {cell: variant_name(cell, names) for cell in cells}


def variant_name(cell: Cell, names: set[str]) -> str:
    texts = setting_texts(cell, names - {"method", *AT_SETTING})
    return " ".join([method_name(cell.settings["method"]), *texts])


def method_name(method: str) -> str:
    return _METHODS.get(method, method)


def at_domains(cell: Cell) -> list[str]:
    wanted: str = cell.settings["at_domains"]
    if wanted == "all":
        return cell.domains
    return [wanted] if wanted in cell.domains else wanted.split(",")


def at_share(cell: Cell) -> float:
    """The real share of AT users in an AT domain, after rounding."""
    return float(cell.at_users / (cell.settings["users_per_domain"] * len(at_domains(cell))))


def at_place(cell: Cell) -> str:
    return "every domain" if cell.settings["at_domains"] == "all" else ", ".join(at_domains(cell))


def at_text(cell: Cell) -> str:
    if cell.at_users in (0, cell.users):
        return f"{'all' if cell.at_users else 'none of the'} {cell.users} users AT"
    return f"{cell.at_users} of {cell.users} users AT, in {at_place(cell)}"


def study_text(cell: Cell) -> str:
    data, threat_model, epsilon, steps = cell.values(STUDY)
    attack = f"PGD-{steps} at ε={value_text('epsilon', epsilon)}"
    return f"{data} ({len(cell.domains)}-domain), {attack}, threat model {threat_model}"


def attack_text(row: Mapping[str, Any]) -> str:
    """Of a row of evaluations.csv, like `PGD-100 (step 0.025ε) ×5 at ε=8/255`."""
    name: str = _ATTACKS.get(row["attack"], row["attack"]).format(row["steps"])
    if row["attack"].startswith("pgd") and row["epsilon"]:
        name += f" (step {row['step_size'] / row['epsilon']:.3g}ε)"
    restarts = f" ×{row['restarts']}" if row["restarts"] > 1 else ""
    epsilon = value_text("epsilon" if row["norm"] == "Linf" else "", row["epsilon"])
    return f"{name}{restarts} at ε={epsilon}" + ", released" * bool(
        row["threat_model"] == "released"
    )


def threat_notes(cells: Sequence[Cell]) -> list[str]:
    released = [cell for cell in cells if cell.settings["threat_model"] == "released"]
    if any(cell.settings["normalize"] != "none" for cell in released):
        return [
            "Threat model 'released' clips normalised images to [0, 1], which moves dark pixels by "
            "far more than epsilon. Use it only to compare with the paper's Digits numbers."
        ]
    return ["Threat model 'released' equals 'pixel' here, as images are not normalised."] * bool(
        released
    )
