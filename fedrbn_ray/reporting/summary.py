"""Tables with a row for every configuration: its scores, or its cost."""

from collections.abc import Mapping, Sequence
from math import nan
from typing import Any

from fedrbn_ray.config.wording import scoring_text, value_text
from fedrbn_ray.reporting.formats import Entry, Number, Table, config_score
from fedrbn_ray.reporting.labels import (
    WORST_RA,
    at_text,
    attack_warnings,
    caveats,
    macs_text,
    study_text,
)
from fedrbn_ray.reporting.protocol import protocol_text
from fedrbn_ray.reporting.results import Configuration, SeedResult, Spread, measures, varied
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.utils.grouping import grouped


def shown_settings(configs: Sequence[Configuration]) -> list[str]:
    has_lambda = any(config.settings["lambda"] is not None for config in configs)
    always = ["method", "lambda"] if has_lambda else ["method"]
    return list(dict.fromkeys(always + varied(configs)))


def setting_labels(config: Configuration, shown: list[str]) -> list[Entry]:
    own = {"method": config.name.text} if config.name else {}
    return [own.get(name) or value_text(name, config.settings[name]) for name in shown]


def summary_table(configs: Sequence[Configuration]) -> Table | None:
    shown = shown_settings(configs)
    configs = [config for config in configs if config.finished]
    if not configs:
        return None
    best = _best(configs)
    several_seeds = any(len(config.by_seed) > 1 for config in configs)
    validated = any(config.validation is not None for config in configs)
    unseen = any(config.unseen_users for config in configs)
    at_users = {at_text(config) for config in configs}
    attacks = {scoring_text(config.attack) for config in configs}
    columns = measures(configs)
    if unseen:
        columns |= {f"unseen_{name}": f"unseen {text}" for name, text in columns.items()}
    if balanced := any(config.imbalanced or config.only_guesses for config in configs):
        columns |= {"balanced_ra": "balanced RA", "balanced_sa": "balanced SA"}
        columns["majority_sa"] = "majority SA"

    rows = []
    for config in configs:
        row = dict(zip(shown, setting_labels(config, shown), strict=True))
        if len(at_users) > 1:
            row["AT users"] = Number(f"{config.at_users}/{config.users}", config.at_users)
        if len(attacks) > 1:
            row["attack"] = scoring_text(config.attack)
        if several_seeds:
            row["seeds"] = str(len(config.finished))
        row |= {
            text: config_score(config, config.spread(n), len(config.finished))
            for n, text in columns.items()
        }
        if validated:
            val = config.validation
            star = "*" if config in best else ""
            row["val"] = None if val is None else Number(f"{star}{val:.1f}", val)
        for name, column in {"MACs": "macs", "paper MACs": "paper_macs"}.items():
            macs = config.spread(column)
            row[name] = macs and Number(macs_text(macs.mean), macs.mean)
        rows.append(row)

    spread = " (± is the standard deviation over seeds)" if several_seeds else ""
    notes = [f"RA, SA: test accuracy in percent, attacked and clean{spread}."]
    if len(attacks) == 1:
        notes[0] += f" The attack is {min(attacks)}."
    if "worst_ra" in columns:
        notes.append(WORST_RA)
    if balanced:
        notes.append("Balanced: the mean over classes, where a rare one counts as much as any.")
        notes.append("Majority SA: that of always giving the commonest class.")
    notes.append("MACs: per round. Paper MACs: as FedRBN's paper counts them.")
    if unseen:
        notes.append("Unseen users never trained, and are in no other column.")
    if validated:
        among = (
            " among those with the same task"
            if len({config.task for config in configs}) > 1
            else ""
        )
        chosen = f"; * is the best row by it{among}" if best else ""
        notes.append(f"val: mean of validation RA and SA, which chose the tested round{chosen}.")
    if len({config.finished[0] for config in configs}) < len(configs):
        notes.append("Rows whose settings must give the same result were trained once.")
    title = "RA, SA and MACs" + (f" with {min(at_users)}" if len(at_users) == 1 else "")
    body = [list(row.values()) for row in rows]
    how = protocol_text(configs, spreads=False, users=len(at_users) > 1)
    protocol = f"On {study_text(*configs)}. {how}"
    return Table(title, [*rows[0]], body, notes=notes + caveats(configs), protocol=protocol)


def _best(configs: Sequence[Configuration]) -> list[Configuration]:
    """By validation, of rows that have the same task."""
    best: list[Configuration] = []
    validated = (
        config for config in configs if config.validation is not None and not config.only_guesses
    )
    for rivals in grouped(validated, lambda config: config.task):
        scores = [config.validation or 0 for config in rivals]
        if min(scores) < max(scores):
            best += [config for config in rivals if config.validation == max(scores)]
    return best


def evaluation_table(study: Sequence[Configuration]) -> Table | None:
    """What `evaluate` found, with a row for every configuration and attack."""
    shown, seeds = shown_settings(study), max(len(config.finished) for config in study)
    more = ["unseen_ra"] if any(config.unseen_users for config in study) else []
    rows, numbers = [], dict[str, str]()
    for config in study:
        by_attack: dict[tuple[str, str], dict[SeedResult, Any]] = {}
        for outcome in config.finished:
            for text, row in outcome.evaluations:
                by_attack.setdefault((text, row["test_samples"]), {})[outcome] = row
        for attack, found in by_attack.items():
            spreads = [Spread.of([r[s] for r in found.values()]) for s in ("ra", "sa", "worst_ra")]
            first, *others = {row["worst_of"] for row in found.values()}
            of = None if others or not first else numbers.setdefault(first, f"({len(numbers) + 1})")
            ra, sa = (config_score(config, spread, seeds, attack) for spread in spreads[:2])
            worst = config_score(config, spreads[2], seeds, attack, of) if of else None
            unseen = (Spread.of([r.get(name, nan) for r in found.values()]) for name in more)
            last = (config_score(config, spread, seeds, attack) for spread in unseen)
            rows.append([*setting_labels(config, shown), *attack, ra, sa, worst, of, *last])
    if not rows:
        return None
    sets = " ".join(f"{number} {attacks}." for attacks, number in numbers.items())
    key = "Worst RA: images that are right and survive a whole set of attacks, if all seeds met it"
    notes = [f"Test accuracy in percent. {key}. {sets}", *attack_warnings(study)]
    title = "Other attacks, on the models from"
    header = [*shown, "attack", "images a user", "RA", "SA", "worst RA", "of"]
    header += ["unseen RA" for _ in more]
    return Table(title, header, rows, notes=notes + caveats(study), labels=len(shown) + 1)


def trial_table(trials: Sequence[Trial], done: Mapping[str, int]) -> Table:
    """What a dry run would train, after the rounds that are `done`."""
    left = {trial.name: trial.settings.rounds - done.get(trial.name, 0) for trial in trials}
    work = sum(trial.macs * left[trial.name] for trial in trials)
    header = ["trial", "users", "AT users", "rounds", "padded images", "MACs", "paper MACs"]
    rows = []
    for trial in trials:
        counts = trial.users, trial.at_users, left[trial.name], trial.cost.padded_images
        macs = map(macs_text, (trial.macs, trial.cost.paper_macs))
        rows.append([trial.name, *(f"{count:,}" for count in counts), *macs])
    notes = [
        "Images and MACs are per round; padded images count every batch as full.",
        f"Training takes at most {macs_text(work)} MACs in all. Evaluation comes on top.",
    ]
    return Table("", header, rows, notes=notes)
