"""Tables with a row for every configuration: its scores, those by domain, or its cost."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedrbn_ray.config.schema import TASK
from fedrbn_ray.config.wording import attack_text, scoring_text, value_text
from fedrbn_ray.reporting.formats import Entry, Number, Table, score
from fedrbn_ray.reporting.labels import at_text, macs_text, threat_notes
from fedrbn_ray.reporting.results import Configuration, SeedResult, Spread, varied
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.utils.grouping import grouped


def _shown(configs: Sequence[Configuration]) -> list[str]:
    has_lambda = any(config.settings["lambda"] is not None for config in configs)
    always = ["method", "lambda"] if has_lambda else ["method"]
    return list(dict.fromkeys(always + varied(configs)))


def _labels(config: Configuration, shown: list[str]) -> list[Entry]:
    return [value_text(name, config.settings[name]) for name in shown]


def summary_table(configs: Sequence[Configuration]) -> Table | None:
    shown = _shown(configs)
    configs = [config for config in configs if config.finished]
    if not configs:
        return None
    best = _best(configs)
    several_seeds = any(len(config.by_seed) > 1 for config in configs)
    validated = any(config.validation is not None for config in configs)
    at_users = {at_text(config) for config in configs}
    attacks = {scoring_text(config.attack) for config in configs}

    rows = []
    for config in configs:
        row = dict(zip(shown, _labels(config, shown), strict=True))
        if len(at_users) > 1:
            row["AT users"] = Number(f"{config.at_users}/{config.users}", config.at_users)
        if len(attacks) > 1:
            row["attack"] = scoring_text(config.attack)
        if several_seeds:
            row["seeds"] = str(len(config.finished))
        row |= {name.upper(): score(config.spread(name), seeds=1) for name in ("ra", "sa")}
        if validated:
            val = config.validation
            star = "*" if config in best else ""
            row["val"] = None if val is None else Number(f"{star}{val:.1f}", val)
        for name, column in {"MACs": "macs", "paper MACs": "paper_macs"}.items():
            macs = config.spread(column)
            row[name] = macs and Number(macs_text(macs.mean), macs.mean)
        rows.append(row)

    spread = " (± is the standard deviation over seeds)" if several_seeds else ""
    notes = [f"RA, SA: test accuracy in percent, attacked and clean{spread}. MACs: per round."]
    if len(attacks) == 1:
        notes[0] += f" The attack is {min(attacks)}."
    if validated:
        among = " among those with the same task" if len(set(map(_task, configs))) > 1 else ""
        chosen = f"; * is the best row by it{among}" if best else ""
        notes.append(f"val: mean of validation RA and SA, which chose the tested round{chosen}.")
    if len({config.finished[0] for config in configs}) < len(configs):
        notes.append("Rows whose settings must give the same result were trained once.")
    title = "RA, SA and MACs" + (f" with {min(at_users)}" if len(at_users) == 1 else "")
    body = [list(row.values()) for row in rows]
    return Table(title, list(rows[0]), body, notes=notes + threat_notes(configs))


def _task(config: Configuration) -> tuple[Any, ...]:
    return config.values(TASK - {"seed"})


def _best(configs: Sequence[Configuration]) -> list[Configuration]:
    """By validation, of rows that have the same task. More AT users would simply always win."""
    best: list[Configuration] = []
    validated = (config for config in configs if config.validation is not None)
    for rivals in grouped(validated, _task):
        scores = [config.validation or 0 for config in rivals]
        if min(scores) < max(scores):
            best += [config for config in rivals if config.validation == max(scores)]
    return best


def role_spread(config: Configuration, domain: str, role: str, column: str) -> Spread | None:
    """The mean over a domain's AT or ST users, spread over seeds."""
    users = (outcome.users for outcome in config.finished)
    scores = [u[column][(u["domain"] == domain) & (u["role"] == role)].mean() for u in users]
    return Spread.of(scores)


def domain_table(study: Sequence[Configuration]) -> Table | None:
    shown, domains = _shown(study), study[0].domains
    seeds = max(len(config.finished) for config in study)
    rows = []
    for config in study:
        for role in ("AT", "ST"):
            spreads = [role_spread(config, d, role, name) for d in domains for name in ("ra", "sa")]
            if any(spreads):
                rows.append([*_labels(config, shown), role, *(score(s, seeds) for s in spreads)])
    if not rows:
        return None
    title = "AT users beside ST users, by domain"
    header = [*shown, "users", *["RA", "SA"] * len(domains)]
    groups = [("", len(shown) + 1), *((domain, 2) for domain in domains)]
    notes = ["Test accuracy in percent. A dash: the domain has no such user.", *threat_notes(study)]
    return Table(title, header, rows, groups, notes, labels=len(shown) + 1)


def evaluation_table(study: Sequence[Configuration]) -> Table | None:
    """What `evaluate` found, with a row for every configuration and attack."""
    shown, seeds = _shown(study), max(len(config.finished) for config in study)
    rows, warnings, numbers = [], [], dict[str, str]()
    for config in study:
        by_attack: dict[tuple[str, str], dict[SeedResult, Any]] = {}
        for outcome in config.finished:
            for row in outcome.evaluations:
                by_attack.setdefault((attack_text(row), row["test_samples"]), {})[outcome] = row
                if pd.notna(row["warnings"]):
                    warnings += [f"{outcome.trial}: {w}." for w in row["warnings"].split("; ")]
        for attack, found in by_attack.items():
            spreads = [Spread.of([r[s] for r in found.values()]) for s in ("ra", "sa", "worst_ra")]
            first, *others = {row["worst_of"] for row in found.values()}
            of = None if others else numbers.setdefault(first, f"({len(numbers) + 1})")
            ra, sa, worst = (score(spread, seeds) for spread in spreads)
            rows.append([*_labels(config, shown), *attack, ra, sa, worst if of else None, of])
    if not rows:
        return None
    sets = " ".join(f"{number} {attacks}." for attacks, number in numbers.items())
    key = "Worst RA: images that are right and survive a whole set of attacks, if all seeds met it"
    notes = [f"Test accuracy in percent. {key}. {sets}", *dict.fromkeys(warnings)]
    title = "Other attacks on the models that were trained and tested with"
    header = [*shown, "attack", "images a user", "RA", "SA", "worst RA", "of"]
    return Table(title, header, rows, notes=notes + threat_notes(study), labels=len(shown) + 1)


def trial_table(trials: Sequence[Trial]) -> Table:
    """What a dry run would train."""
    header = ["trial", "users", "AT users", "rounds", "padded images", "MACs", "paper MACs"]
    rows = []
    for trial in trials:
        counts = trial.users, trial.at_users, trial.settings.rounds, trial.padded_images
        macs = map(macs_text, (trial.macs, trial.paper_macs))
        rows.append([trial.name, *(f"{count:,}" for count in counts), *macs])
    notes = [
        "Images and MACs are per round; padded images count every batch as full.",
        f"Training takes at most {macs_text(sum(trial.work for trial in trials))} MACs in all. "
        "Evaluation comes on top.",
    ]
    return Table("", header, rows, notes=notes)
