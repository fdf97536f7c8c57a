"""Tables with a row for every point: its scores, its scores by domain, or what it would cost."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedrbn_ray._records import Trial
from fedrbn_ray._reports.cells import Cell, Outcome, Spread, by_at_setting, varied
from fedrbn_ray._reports.formats import Entry, Number, Table, score
from fedrbn_ray._reports.labels import at_text, attack_text, macs_text, threat_notes, value_text


def _shown(cells: Sequence[Cell]) -> list[str]:
    always = ["method"] + ["lambda"] * any(cell.settings["lambda"] is not None for cell in cells)
    return list(dict.fromkeys(always + varied(cells)))


def _labels(cell: Cell, shown: list[str]) -> list[Entry]:
    return [value_text(name, cell.settings[name]) for name in shown]


def summary_table(cells: Sequence[Cell]) -> Table | None:
    shown = _shown(cells)
    cells = [cell for cell in cells if cell.finished]
    if not cells:
        return None
    best = _best(cells)
    several_seeds = any(len(cell.by_seed) > 1 for cell in cells)
    validated = any(cell.validation is not None for cell in cells)
    at_users = {at_text(cell) for cell in cells}

    rows = []
    for cell in cells:
        row = dict(zip(shown, _labels(cell, shown), strict=True))
        if len(at_users) > 1:
            row["AT users"] = Number(f"{cell.at_users}/{cell.users}", cell.at_users)
        if several_seeds:
            row["seeds"] = str(len(cell.finished))
        row |= {name.upper(): score(cell.spread(name), seeds=1) for name in ("ra", "sa")}
        if validated:
            val = cell.validation
            row["val"] = None if val is None else Number(f"{'*' * (cell in best)}{val:.1f}", val)
        for name, column in {"MACs": "macs", "paper MACs": "paper_macs"}.items():
            macs = cell.spread(column)
            row[name] = macs and Number(macs_text(macs.mean), macs.mean)
        rows.append(row)

    spread = " (± is the standard deviation over seeds)" if several_seeds else ""
    notes = [f"RA, SA: test accuracy in percent, attacked and clean{spread}. MACs: per round."]
    if validated:
        among = " among those with the same AT users" if len(at_users) > 1 else ""
        chosen = f"; * is the best row by it{among}" if best else ""
        notes.append(f"val: mean of validation RA and SA, which chose the tested round{chosen}.")
    if len({cell.finished[0] for cell in cells}) < len(cells):
        notes.append("Rows whose settings must give the same result were trained once.")
    title = "RA, SA and MACs" + (f" with {min(at_users)}" if len(at_users) == 1 else "")
    return Table(
        title,
        list(rows[0]),
        [list(row.values()) for row in rows],
        notes=notes + threat_notes(cells),
    )


def _best(cells: Sequence[Cell]) -> list[Cell]:
    """By validation, of rows that have the same task. More AT users would simply always win."""
    best: list[Cell] = []
    validated = (cell for cell in cells if cell.validation is not None)
    for rivals in by_at_setting(validated):
        scores = [cell.validation or 0 for cell in rivals]
        if min(scores) < max(scores):
            best += [cell for cell in rivals if cell.validation == max(scores)]
    return best


def role_spread(cell: Cell, domain: str, role: str, column: str) -> Spread | None:
    """The mean over a domain's AT or ST users, spread over seeds."""
    users = (outcome.users for outcome in cell.finished)
    return Spread.of(
        [u[column][(u["domain"] == domain) & (u["role"] == role)].mean() for u in users]
    )


def domain_table(study: Sequence[Cell]) -> Table | None:
    shown, domains = _shown(study), study[0].domains
    seeds = max(len(cell.finished) for cell in study)
    rows = []
    for cell in study:
        for role in ("AT", "ST"):
            spreads = [role_spread(cell, d, role, name) for d in domains for name in ("ra", "sa")]
            if any(spreads):
                rows.append([*_labels(cell, shown), role, *(score(s, seeds) for s in spreads)])
    if not rows:
        return None
    return Table(
        "AT users beside ST users, by domain",
        [*shown, "users", *["RA", "SA"] * len(domains)],
        rows,
        [("", len(shown) + 1), *((domain, 2) for domain in domains)],
        ["Test accuracy in percent. A dash: the domain has no such user.", *threat_notes(study)],
        labels=len(shown) + 1,
    )


def evaluation_table(study: Sequence[Cell]) -> Table | None:
    """What `evaluate` found, with a row for every point and attack."""
    shown, seeds = _shown(study), max(len(cell.finished) for cell in study)
    rows, warnings, numbers = [], [], dict[str, str]()
    for cell in study:
        by_attack: dict[tuple[str, str], dict[Outcome, Any]] = {}
        for outcome in cell.finished:
            for row in outcome.evaluations:
                by_attack.setdefault((attack_text(row), row["test_samples"]), {})[outcome] = row
                if pd.notna(row["warnings"]):
                    warnings += [f"{outcome.trial}: {w}." for w in row["warnings"].split("; ")]
        for attack, found in by_attack.items():
            spreads = [Spread.of([r[s] for r in found.values()]) for s in ("ra", "sa", "worst_ra")]
            first, *others = {row["worst_of"] for row in found.values()}
            of = None if others else numbers.setdefault(first, f"({len(numbers) + 1})")
            ra, sa, worst = (score(spread, seeds) for spread in spreads)
            rows.append([*_labels(cell, shown), *attack, ra, sa, worst if of else None, of])
    if not rows:
        return None
    sets = " ".join(f"{number} {attacks}." for attacks, number in numbers.items())
    key = "Worst RA: images that are right and survive a whole set of attacks, if all seeds met it"
    return Table(
        "Other attacks on the models that were trained and tested with",
        [*shown, "attack", "images a user", "RA", "SA", "worst RA", "of"],
        rows,
        notes=[
            f"Test accuracy in percent. {key}. {sets}",
            *dict.fromkeys(warnings),
            *threat_notes(study),
        ],
        labels=len(shown) + 1,
    )


def trial_table(trials: Sequence[Trial]) -> Table:
    """What a dry run would train."""
    header = ["trial", "users", "AT users", "rounds", "padded images", "MACs", "paper MACs"]
    rows = [
        [
            trial.name,
            *(
                f"{n:,}"
                for n in (trial.users, trial.at_users, trial.settings.rounds, trial.padded_images)
            ),
            *map(macs_text, (trial.macs, trial.paper_macs)),
        ]
        for trial in trials
    ]
    notes = [
        "Images and MACs are per round; padded images count every batch as full.",
        f"Training takes at most {macs_text(sum(trial.work for trial in trials))} MACs in all. "
        "Evaluation comes on top.",
    ]
    return Table("", header, rows, notes=notes)
