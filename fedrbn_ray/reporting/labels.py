"""The paper's words for methods and settings."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any

from fedrbn_ray.config.domains import from_column, from_unseen_column, quoted
from fedrbn_ray.config.schema import BUILTIN, OWN, Settings
from fedrbn_ray.config.wording import scoring_text, value_text
from fedrbn_ray.datasets.shares import cuts
from fedrbn_ray.reporting.configurations import AT_SETTING, Configuration, varied
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.text import listed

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
    "fatbn-free": "FATBN+Free",
    "fatbn-nfgsm": "FATBN+N-FGSM",
    "calfat-carry": "CalFAT+carry",
    "fatbn-carry": "FATBN+carry",
    "fatbn-carry-view": "FATBN+carry+view",
    "fedrbn-own": "FedRBN-own",
}
WORST_RA = "Worst RA: right when clean, under RA's attack, and under one on the nearest classes."
ASR_NOTE = "ASR: the backdoor's success rate in percent, where lower is better."
GUESS = "†"
ROLES = ("AT", "ST", "unseen", "malicious")
SYMBOLS = {"lambda": "λ", "temperature": "T", "epsilon": "ε", "prox_mu": "μ"}


def macs_text(macs: float) -> str:
    exponent = max(3, (len(str(round(macs))) - 1) // 3 * 3)
    return f"{macs / 10**exponent:.2f}e{exponent}"


def model_text(trial: str, test_bn: str | None) -> str:
    return trial if test_bn in (None, "adv") else f"{trial} ({test_bn} BN)"


def setting_texts(config: Configuration, names: Collection[str]) -> list[str]:
    return [
        f"{SYMBOLS.get(name, name.removeprefix(OWN))}={value_text(name, value)}"
        for name, value in config.settings.items()
        if name in names and value is not None
    ]


def variant_names(
    configs: Sequence[Configuration], besides: Collection[str] = (), told: Collection[str] = ()
) -> dict[Configuration, str]:
    """Names each configuration by its method and whatever else differs, except who is AT, the
    settings of an axis (`besides`) and those that are `told` elsewhere."""
    names = {"lambda", *varied(configs)} - {*besides, *told}
    found: dict[Configuration, str] = {}
    for same in grouped(configs, lambda config: config.name):
        lone = {"lambda"} if same[0].name and "lambda" not in varied(same) else set()
        found |= {config: variant_name(config, names - lone, besides) for config in same}
    return {config: found[config] for config in configs}


def variant_name(config: Configuration, names: set[str], besides: Collection[str] = ()) -> str:
    """A name for one value of a setting does not serve where that setting is an axis."""
    name = config.name if config.name and not config.name.stands_for & {*besides} else None
    texts = setting_texts(
        config, names - {"method", *AT_SETTING, *(name.stands_for if name else ())}
    )
    return " ".join([name.text if name else method_name(config.settings["method"]), *texts])


def shown_settings(configs: Sequence[Configuration]) -> list[str]:
    has_lambda = any(config.settings["lambda"] is not None for config in configs)
    always = ["method", "lambda"] if has_lambda else ["method"]
    return list(dict.fromkeys(always + varied(configs)))


def setting_labels(config: Configuration, shown: list[str]) -> list[str]:
    own = {"method": config.name.text} if config.name else {}
    return [own.get(name) or value_text(name, config.settings[name]) for name in shown]


def method_text(config: Configuration) -> str:
    return config.name.text if config.name else method_name(config.settings["method"])


def method_name(method: str) -> str:
    return _METHODS.get(method, method)


def at_domains(config: Configuration) -> list[str]:
    unseen = unseen_domains(config)
    return [
        n for n in from_column(config.settings["at_domains"], config.domains) if n not in unseen
    ]


def unseen_domains(config: Configuration) -> list[str]:
    return from_unseen_column(config.settings["unseen_domains"], config.domains)


def at_share(config: Configuration) -> float:
    """Returns the real share of AT users in an AT domain, after rounding."""
    if config.natural and config.finished:  # Their domains differ in size.
        domains = config.finished[0].users["domain"][: config.users]
        return float(config.at_users / domains.isin(at_domains(config)).sum())
    per_domain = config.users / (len(config.domains) - len(unseen_domains(config)))
    return config.at_users / (per_domain * len(at_domains(config)))


def at_place(config: Configuration) -> str:
    if config.settings["at_domains"] == "all":
        return "every training domain" if unseen_domains(config) else "every domain"
    unclear = re.compile(r'[,"]|^\s|\s$|^every domain$')
    return ", ".join(quoted([n]) if unclear.search(n) else n for n in at_domains(config))


def at_text(config: Configuration) -> str:
    if config.at_users in (0, config.users):
        return f"{'all' if config.at_users else 'none of the'} {config.users} users AT"
    budgets = config.demoting_budgets
    which = f"by the budgets {budgets}" if budgets else f"in {at_place(config)}"
    return f"{config.at_users} of {config.users} users AT, {which}"


def at_text_over(side: Sequence[Configuration]) -> str:
    """Says who is AT in a row that leaves each domain out in turn, with any AT users there."""
    if len({*map(at_text, side)}) == 1:
        return at_text(side[0])
    ratio, domains = side[0].values(AT_SETTING)
    return f"{ratio:.0%} of users AT, in those of {domains} that train"


def attack_warnings(configs: Sequence[Configuration]) -> list[str]:
    """Returns the warnings that `evaluate` gave on these results."""
    rows = (row for config in configs for seed in config.finished for row in seed.evaluated)
    said = ((row["trial"], row["warnings"]) for row in rows if isinstance(row["warnings"], str))
    pairs = dict.fromkeys((trial, text) for trial, texts in said for text in texts.split("; "))
    by_text = grouped(pairs, lambda pair: pair[1])
    return [f"{listed([trial for trial, _ in same], 3)}: {same[0][1]}." for same in by_text]


def images_text(data: Mapping[str, Any], trials: Sequence[Settings]) -> str:
    """Names any cut and any resize. `data` is the manifest's."""
    limits: dict[str, set[int]] = {}
    user = data.get("largest_user")
    for settings, sizes in product(trials, [user] if user else data["domains"].values()):
        for kind, most in cuts(sizes["pool"], sizes.get("test", 0), settings).items():
            limits.setdefault(kind, set()).add(most)
    kinds = [f"{' or '.join(f'{n:,}' for n in sorted(limits[kind]))} {kind}" for kind in limits]
    texts = (
        [f"cut to {joined(kinds, 'and')} images a {'user' if user else 'domain'}"] if kinds else []
    )
    side, sides = trials[0].image_size, sorted({*(data.get("sides") or ())})
    if sides and sides != [side]:
        texts.append(f"resized to {side} pixels a side from {' to '.join(map(str, sides))}")
    elif not sides and trials[0].data != BUILTIN:
        texts.append(f"read at {side} pixels a side")
    if data["bit_depth"] not in (None, 16):
        texts.append(f"read as {data['bit_depth']}-bit")
    return ", ".join(texts)


def images_of(configs: Sequence[Configuration]) -> str:
    seeds = [next(iter(config.by_seed.values())) for config in configs]
    return images_text(configs[0].data, [seed.settings for seed in seeds])


def joined(texts: Sequence[str], word: str) -> str:
    """Returns a list in words, such as `a, b or c`."""
    return f" {word} ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))


def study_text(*configs: Configuration) -> str:
    return "; ".join(map(_setting_text, grouped(configs, lambda config: config.setting)))


def _setting_text(configs: Sequence[Configuration]) -> str:
    data, threat_model, test_set, attack = configs[0].setting
    data += f" ({len(configs[0].domains)}-domain)"
    turns = list(dict.fromkeys(config.settings["unseen_domains"] for config in configs))
    if len(turns) > 1:
        data += f", with {listed(turns, 6)} unseen in turn"
    elif turns != ["none"]:
        data += f", with {turns[0]} unseen"
    if images := images_of(configs):
        data += f", {images}"
    tested = "" if test_set == "share" else f", test set {test_set}"
    return f"{data}{tested}, {scoring_text(attack)}, threat model {threat_model}"


def caveats(configs: Sequence[Configuration]) -> list[str]:
    """Returns what a reader of any table or figure of these must know."""
    names = variant_names(configs)
    guesses = [
        f"{names[c]} ({majority.mean:.1f})"
        for c in configs
        if c.only_guesses and (majority := c.spread("majority_sa"))
    ]
    note = f"{GUESS} No better than always giving the commonest class, whose SA is in brackets: "
    on_guesses = [f"{note}{listed([*dict.fromkeys(guesses)], 3)}."] if guesses else []
    return on_guesses + _threat_notes(configs)


def _threat_notes(configs: Sequence[Configuration]) -> list[str]:
    released = [config for config in configs if config.settings["threat_model"] == "released"]
    if any(config.settings["normalize"] != "none" for config in released):
        return [
            "Threat model 'released' clips normalised images to [0, 1], which moves dark pixels by "
            "far more than epsilon. Use it only to compare with the paper's Digits numbers."
        ]
    if released:
        return ["Threat model 'released' equals 'pixel' here, as images are not normalised."]
    return []
