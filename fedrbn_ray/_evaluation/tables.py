"""The files of `evaluate`, made anew from all jobs, and what it prints."""

import io
from collections.abc import Sequence

from rich.console import Console

from fedrbn_ray._evaluation.findings import accuracy, percent, signs_of_masking, within, worst_case
from fedrbn_ray._evaluation.jobs import HUGE_EPSILON, Job
from fedrbn_ray._evaluation.stored_run import StoredRun
from fedrbn_ray._reports.cells import grouped
from fedrbn_ray._reports.charts import SCORES, legend, panels, styled
from fedrbn_ray._reports.formats import Table, print_table
from fedrbn_ray._reports.labels import attack_text, value_text
from fedrbn_ray._reports.run_files import Row, csv_bytes
from fedrbn_ray._reports.run_folder import EVALUATION_DETAILS, EVALUATIONS
from fedrbn_ray._text import printable

USERS, CHECKS, FIGURE = EVALUATION_DETAILS
_MOST_CURVES = 20
# Another device rounds differently, and may turn an image or two.
_SA_DRIFT = 0.5


class Evaluations:
    def __init__(self, run: StoredRun, jobs: Sequence[Job]) -> None:
        self._run = run
        self._results = {(row["trial"], row["test_bn"]): row for row in run.results}
        self._of_trial = {trial: row for (trial, _), row in self._results.items()}
        self._people = {(row["trial"], int(row["user"])): row for row in run.users}
        jobs = [job for job in jobs if job.finished and job.target.trial in self._of_trial]
        self._models = {each[0].target: each for each in grouped(jobs, lambda job: job.target)}
        self._signs = {target: [*signs_of_masking(each)] for target, each in self._models.items()}
        self._rows = {job: self._row(job) for job in jobs}

    def write(self) -> None:
        asked = [job for job in self._rows if not job.check]
        tables = {
            EVALUATIONS: [self._rows[job] for job in asked],
            USERS: [row for job in asked for row in self._user_rows(job)],
            CHECKS: [row for job, row in self._rows.items() if job.check],
        }
        for name, rows in tables.items():
            if rows:
                self._run.store.write(name, csv_bytes(rows[0], rows))
            else:
                self._run.store.delete(name)
        if curves := self._curves([job for job in self._rows if job.check]):
            self._run.store.write(FIGURE, _figure(curves))
        else:
            self._run.store.delete(FIGURE)

    def print(self, console: Console, jobs: Sequence[Job]) -> None:
        """Every attack on the models of `jobs`, and their checks."""
        targets = {job.target for job in jobs}
        rows = [row for job, row in self._rows.items() if job.target in targets and not job.check]
        rows.sort(key=lambda row: list(self._of_trial).index(row["trial"]))
        scores = ("ra", "sa", "worst_ra")
        body = [
            [
                _label(row),
                attack_text(row),
                f"{row['images']:,}",
                *(f"{row[s]:.1f}" for s in scores),
            ]
            for row in rows
        ]
        notes = [
            "Worst RA: images that are right, and survive all attacks within ε that met them all."
        ]
        header = ["trial", "attack", "images", "RA", "SA", "worst RA"]
        print_table(console, Table("Test accuracy in percent", header, body, notes=notes, labels=2))

        if curves := self._curves([job for job in jobs if job.check]):
            radii = sorted({radius for curve in curves.values() for radius in curve})
            body = [
                [name, *(f"{curve[r]:.1f}" if r in curve else "-" for r in radii)]
                for name, curve in curves.items()
            ]
            header = [
                "trial",
                *("any" if r == HUGE_EPSILON else value_text("epsilon", r) for r in radii),
            ]
            console.print()
            print_table(console, Table("RA against ε, under PGD-20", header, body))
        warnings = (f"{r['trial']}: {w}" for r in rows for w in r["warnings"].split("; ") if w)
        for warning in dict.fromkeys(warnings):
            console.print(printable(f"Warning: {warning}"))

    def _identity(self, job: Job) -> Row:
        result, attack = self._of_trial[job.target.trial], job.attack._asdict()
        return (
            {name: result[name] for name in ("trial", "method", "lambda", "seed")}
            | {"attack": attack.pop("name"), "norm": job.attack.norm, **attack}
            | {"threat_model": job.target.threat_model, "test_bn": job.target.test_bn}
            | {"test_samples": job.samples, "code": job.target.code}
        )

    def _row(self, job: Job) -> Row:
        sa, warnings = accuracy(job.clean), [*sorted(job.warnings), *self._signs[job.target]]
        result = self._results.get((job.target.trial, job.target.test_bn or ""))
        if result and job.samples == "all" and abs(sa - float(result["sa"])) > _SA_DRIFT:
            warnings.append(
                f"SA was {float(result['sa']):.1f} in the run, so this is another model"
            )
        rivals = within(job, self._models[job.target])
        return self._identity(job) | {
            "images": sum(map(len, job.attacked.values())),
            "ra": accuracy(job.attacked),
            "sa": sa,
            "worst_ra": accuracy(worst_case(job, self._models[job.target])),
            "worst_of": "; ".join(sorted({attack_text(self._identity(each)) for each in rivals})),
            "warnings": "; ".join(
                warning.replace("; ", ", ") for warning in dict.fromkeys(warnings)
            ),
        }

    def _user_rows(self, job: Job) -> list[Row]:
        worst, identity = worst_case(job, self._models[job.target]), self._identity(job)
        return [
            identity
            | {
                name: self._people[job.target.trial, user][name]
                for name in ("user", "domain", "role")
            }
            | {"images": len(worst[user]), "ra": percent(job.attacked[user])}
            | {"sa": percent(job.clean[user]), "worst_ra": percent(worst[user])}
            for user in sorted(worst)
        ]

    def _curves(self, checks: Sequence[Job]) -> dict[str, dict[float, float]]:
        curves: dict[str, dict[float, float]] = {}
        for row in (
            self._rows[job] for job in checks if job in self._rows and job.attack.name == "pgd"
        ):
            curve = curves.setdefault(f"{_label(row)}, {row['images']:,} images", {0: row["sa"]})
            curve[row["epsilon"]] = row["ra"]
        return curves


def _label(row: Row) -> str:
    return str(row["trial"]) + f" ({row['test_bn']} BN)" * (row["test_bn"] not in (None, "adv"))


@styled()
def _figure(curves: dict[str, dict[float, float]]) -> bytes:
    figure, (panel,) = panels([SCORES["ra"]], "ε, in grey levels (1/255)")
    for name, curve in list(curves.items())[:_MOST_CURVES]:
        radii = sorted(curve.keys() - {HUGE_EPSILON})
        panel.plot([255 * r for r in radii], [curve[r] for r in radii], marker="o", label=name)
    cut = f"; the first {_MOST_CURVES} of {len(curves)} models" * (len(curves) > _MOST_CURVES)
    panel.set(title=f"RA against ε: L∞ PGD-20 on a sample of the test images{cut}", ylim=(0, 100))
    legend(figure, panel)
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return file.getvalue()
