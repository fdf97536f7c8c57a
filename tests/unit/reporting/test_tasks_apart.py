"""A sweep of attacks, defences and methods: its grid, its pairs, its panels, and who counts."""

import csv
import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from folders import Dictated, printed, trained, without_figures

from fedrbn_ray import api
from fedrbn_ray.config.catalogue import DOMAINS
from fedrbn_ray.datasets.users import divide
from fedrbn_ray.federated.reports import RoundReport, Score, UserReport
from fedrbn_ray.federated.reports import Tested as Scores
from fedrbn_ray.reporting.explorer import explorer_data
from fedrbn_ray.reporting.protocol import setup_text
from fedrbn_ray.reporting.report import FIGURES, gather_as_before, write_report
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.samples import samples
from fedrbn_ray.reporting.tables.kinds import TABLES, table_text
from fedrbn_ray.runs.records import Finished
from fedrbn_ray.utils.errors import InputError

ATTACKS = {"none": 50, "label-flip": 40, "backdoor": 30, "sign-flip": 20, "ipm": 10}
SPACE = f"""
malicious_ratio: 0.2
poisoning: {[*ATTACKS]}
grids:
- {{method: [fedrbn, fatavg], aggregator: [mean, median]}}
- {{method: fedrbn, aggregator: median, propagation: robust}}
"""


def ra_of(s):
    """Tens tell the attack, and ones the solution. Two seeds lie 1 from their mean."""
    solution = (s.method == "fedrbn") + 2 * (s.aggregator == "median")
    return ATTACKS[s.poisoning] + solution + 4 * (s.propagation == "robust") + 2 * s.seed - 1


def finish(run, trial, ra):
    """Malicious users score 1, and ASR falls as RA rises."""
    users = []
    for u in divide(run.domains, trial.settings, run.labels).users:
        who = u.id, u.domain, "AT" if u.at else "ST", 9, 9
        users.append(
            UserReport(*who, *((1, 1) if u.malicious else (ra, 80)), malicious=u.malicious)
        )
    asr = {"asr": 100 - ra} if trial.settings.poisoning == "backdoor" else {}
    tested = Scores(Score(ra, 80), Score(ra, 80), users, None, others=asr)
    run.folder.on_round(trial, RoundReport(1, 1, {"clean": 2}, Score(ra, 80)))
    report = Finished(1, dict.fromkeys(trial.test_bns, tested), None, [], weights="", files={})
    run.folder.on_finish(trial, report, [])


def dictated(path, space, ra=ra_of, **flags):
    run = Dictated(path, space, **flags)
    for trial in run.trials:
        if (score := ra(trial.settings)) is not None:
            finish(run, trial, score)
    return run.path


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return dictated(tmp_path_factory.mktemp("apart") / "run", SPACE, seeds=2, eval_every=1)


def text(folder, kind="grid", form="md", **options):
    results = gather([folder], **options)
    return table_text(results, *TABLES[kind](results), form)


def rows(folder, kind="grid", **options):
    return list(csv.DictReader(io.StringIO(text(folder, kind, "csv", **options))))


def bold(markdown):
    return [float(mean) for mean in re.findall(r"\*\*([\d.]+)", markdown)]


def test_a_sweep_of_tasks_and_solutions_has_a_grid_without_any_flag(sweep, tmp_path):
    lines = [
        line.replace(" ± 1.4", "").replace(" 80.0 ± 0.0", "")
        for line in printed(sweep, kind="grid")
    ]
    assert lines[2:4] == [
        "none label-flip backdoor sign-flip",
        "method aggregator propagation RA SA RA SA RA SA ASR RA SA",
    ]
    assert lines[5:10] == [
        "fedrbn mean cosine 51.0 41.0 31.0 69.0 21.0",
        "fedrbn median cosine 53.0 43.0 33.0 67.0 23.0",
        "fedrbn median robust 57.0 47.0 37.0 63.0 27.0",
        "fatavg mean - 50.0 40.0 30.0 70.0 20.0",
        "fatavg median - 52.0 42.0 32.0 68.0 22.0",
    ]
    assert (lines[11], lines[14]) == ("ipm", "fedrbn mean cosine 11.0")
    assert [rows(sweep)[0][f"backdoor ASR{part}"] for part in ("", " seeds")] == ["69.0", "2"]
    for where in (["poisoning=ipm"], ["method=fatavg", "aggregator=mean"]):
        assert not TABLES["grid"](gather([sweep], where=where))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("summary", {}),
        ("grid", {}),
        ("grid", {"columns": "aggregator,method"}),
        ("grid", {"rows": "method"}),
    ],
)
def test_each_task_has_its_own_best_and_the_lowest_asr_wins(sweep, kind, options):
    assert sorted(bold(text(sweep, kind, **options))) == [17, 27, 37, 47, 57, 63]


def test_a_destroyed_model_is_not_the_best_defence(tmp_path):
    run = Dictated(
        tmp_path / "run",
        "aggregator: [mean, median, krum]",
        poisoning="backdoor",
        malicious_ratio=0.2,
    )
    users = [UserReport(k, "MNIST", "ST", 9, 9, 0, 0) for k in range(10)]
    lost = Scores(Score(0, 0), Score(0, 0), users, None, others={"asr": float("nan")})
    run.folder.on_finish(
        run.trials[0], Finished(1, {"adv": lost}, None, [], weights="", files={}), []
    )
    for trial, ra in zip(run.trials[1:], (10, 20), strict=True):
        finish(run, trial, ra)
    assert bold(text(run.path, "summary")) == [20, 80]
    assert [row["ASR"] for row in rows(run.path, "summary")] == ["", "90.0", "80.0"]


def test_no_setting_is_averaged_over_and_an_unread_one_keeps_its_row(sweep):
    found = rows(sweep, rows="poisoning", columns="propagation", where=["aggregator=median"])
    assert [*found[0]][:2] == ["poisoning", "method"] and len(found) == 10
    cells = [
        [row[f"{n} RA"] for n in ("cosine", "robust", "propagation not read")] for row in found
    ]
    assert cells[:2] == [["53.0", "57.0", ""], ["", "", "52.0"]]
    assert "Defence: aggregator median; propagation cosine or robust." in found[0]["table notes"]


def test_where_takes_any_value_of_a_setting_and_is_kept_for_the_next_report(sweep, tmp_path):
    where = ["poisoning=ipm", "poisoning=none", "propagation=robust", "aggregator=median"]
    found = rows(sweep, "summary", where=where)
    assert sorted(float(row["RA"]) for row in found) == [12, 17, 52, 57]
    assert "4 of 25 rows, by poisoning=ipm" in found[0]["table notes"]
    run = shutil.copytree(sweep, tmp_path / "run")
    with without_figures():
        write_report(
            results := gather([run], where=where, columns="method", name=[["fatavg", "<b>"]])
        )
    again = gather_as_before(str(run), results.runs[0].store)
    assert (len(again.configs), again.options.columns) == (4, "method")
    assert 'scope="colgroup">&lt;b&gt;<' in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["poisonin=ipm"]}, "--where has an unknown .*did you mean 'poisoning'"),
        ({"where": ["poisoning=alie"]}, "no row with the poisoning alie; those rows have none, "),
        ({"where": ["ipm"]}, "must be KEY=VALUE"),
        ({"where": ["propagation=robust", "aggregator=mean"]}, "no row with all of"),
        ({"rows": "method,agregator"}, "--rows has an unknown .*did you mean 'aggregator'"),
        ({"columns": "seed"}, "cannot take the seed"),
        ({"rows": "method", "columns": "method"}, "in both"),
    ],
)
def test_flags_that_fit_nothing_are_refused(sweep, options, message):
    with pytest.raises(InputError, match=message):
        rows(sweep, **options)


def differences(folder, *words, measure="RA"):
    found = rows(folder, "comparisons", compare=[words] if words else [])
    return [float(row["difference"]) for row in found if row["measure"] == measure]


def test_pairs_match_on_all_other_settings(sweep):
    assert sorted(differences(sweep)) == sorted([4, 5, 6, 7] * 5)
    assert differences(sweep, "aggregator=median", "aggregator=mean") == [2] * 10
    assert differences(sweep, "aggregator=median", "aggregator=mean", measure="ASR") == [-2] * 2
    assert sorted(differences(sweep, "fedrbn", "fatavg")) == [1] * 10 + [5] * 5
    assert differences(sweep, "fedrbn aggregator=mean poisoning=ipm", "fatavg") == [1]
    assert differences(sweep, "poisoning=ipm", "poisoning=none") == [-40] * 5
    assert differences(sweep, "fedrbn", "fatavg aggregator=mean poisoning=none") == [1, 3, 7]


def test_no_row_stands_in_for_a_failed_partner_or_for_other_honest_users(tmp_path):
    space = "method: [fatbn, fatavg]\naggregator: [mean, median]\nmalicious_ratio: [0.2, 0.4]"
    failed = ("fatavg", "median")
    run = dictated(
        tmp_path / "run", space, lambda s: None if (s.method, s.aggregator) == failed else ra_of(s)
    )
    assert differences(run, "fatbn", "fatavg") == [0, 0]
    with pytest.raises(InputError, match="the same malicious users"):
        differences(run, "malicious_ratio=0.4", "malicious_ratio=0.2")


def test_rows_whose_at_users_make_others_malicious_are_no_pair(tmp_path):
    space = "method: fatbn\nat_ratio: [0.2, 0.6]\nmalicious_ratio: 0.5\nmalicious_role: at"
    with pytest.raises(InputError, match="the same malicious users"):
        differences(dictated(tmp_path / "run", space), "at_ratio=0.6", "at_ratio=0.2")


def test_malicious_users_are_in_no_score_and_are_listed_apart(sweep):
    where = ["poisoning=ipm", "method=fatavg", "aggregator=mean"]
    (row,) = rows(sweep, "users", where=where)
    assert {row[f"RA {n}"] for n in ("mean", "AT", "ST", "worst domain", "worst user")} == {"10.0"}
    by_role = {
        row["users"]: {row["MNIST SA"], row["SVHN SA"]} - {""}
        for row in rows(sweep, "domains", where=where)
    }
    assert by_role == {"AT": {"80.0"}, "ST": {"80.0"}, "malicious": {"1.0"}}
    results = gather([sweep], where=where)
    assert [user[2] for user in explorer_data(results)["trials"][0]["users"]].count(
        "malicious"
    ) == 2
    threat = "The seed makes 2 of 10 users malicious, of any role, with poisoning ipm. Scores and"
    assert threat in setup_text(results.configs) and threat in row["table notes"]


def test_intervals_count_the_images_of_honest_users_and_curves_have_asr(digits, tmp_path):
    flags = {
        "rounds": 1,
        "attack_steps": 1,
        "image_size": 8,
        "users_per_domain": 2,
        "max_train": 40,
    }
    flags |= {"data": str(digits), "poisoning": "backdoor", "malicious_ratio": 0.25}
    run = trained(tmp_path / "run", "method: fatbn", **flags)
    (config,) = gather([run]).configs
    (seed,), users = config.finished, api.load_run(run).users
    found, outcomes = samples(seed, config.attack), seed.run.outcomes(seed.trial, None).by_user
    honest = np.concatenate([outcomes[k].images for k in users["user"][~users["malicious"]]])
    assert users["malicious"].sum() == 1 and sorted(found["SA"].pulls) == sorted(honest)
    assert [found[n].score for n in ("RA", "SA", "ASR")] == pytest.approx(
        [seed.result[n] for n in ("ra", "sa", "asr")]
    )
    (chart,) = FIGURES["learning"][1]([config])
    (panel,) = (panel for panel in chart.figure.axes if "ASR" in panel.get_ylabel())
    assert panel.lines[0].get_ydata().tolist() == seed.rounds["val_asr"].tolist()


def test_nothing_published_stands_beside_malicious_users(tmp_path):
    flags = {"domains": DOMAINS["digits"], "images": (7430, 1860), "preset": "digits"}
    space = "method: fatbn\nthreat_model: released\nmalicious_ratio: [0, 0.2]"
    run = dictated(tmp_path / "run", space, lambda s: 40 + 10 * s.malicious_ratio, **flags)
    assert [row["20% RA"] for row in rows(run, "benchmark") if row["source"] == "ours"] == ["40.0"]
    assert not TABLES["benchmark"](gather([run], where=["malicious_ratio=0.2"]))


def drawn(folder, kind):
    """Returns the first points of the lines in each panel that has a title."""
    charts = FIGURES[kind][1](gather([folder]).configs)
    return {
        panel.get_title("left"): [xy[0] for line in panel.lines if len(xy := line.get_xydata())]
        for chart in charts
        for panel in chart.figure.axes
        if panel.get_title("left")
    }


@pytest.mark.parametrize("kind", ["learning", "cost"])
def test_every_task_has_a_panel_with_all_of_its_rows(sweep, kind):
    found = {
        title: sorted(y for _, y in points if y > 9) for title, points in drawn(sweep, kind).items()
    }
    for attack, tens in ATTACKS.items():
        assert {tens + ones for ones in (0, 1, 2, 3, 7)} <= {*found[f"poisoning={attack}"]}
        assert all(tens - 2 < y < tens + 9 for y in found[f"poisoning={attack}"])


def test_series_beyond_a_figures_limit_get_another_figure(tmp_path):
    run = Dictated(tmp_path / "run", f"lr: {[*range(1, 24)]}", method="fatavg")
    charts = FIGURES["learning"][1](gather([run.finish_all()]).configs)
    assert [len(chart.figure.axes[0].lines) for chart in charts] == [12, 11]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex, with booktabs")
def test_the_grid_compiles_within_the_page(sweep, tmp_path):
    shapes = [{}, {"columns": "aggregator,method"}, {"rows": "poisoning"}]
    body = "".join(text(sweep, form="tex", name=[("fatavg", "a_b&50%")], **s) for s in shapes)
    start = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "a.tex").write_text("\n".join([start, body, r"\end{document}"]))
    argv = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a.tex"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0 and not re.search("Overfull|too large", done.stdout), done.stdout


def test_malicious_rows_are_not_ranked_and_a_figure_counts_the_seeds_that_they_take(tmp_path):
    space = "method: [fedrbn, fatavg]\nmalicious_ratio: 0.4\npoisoning: ipm"
    results = gather([dictated(tmp_path / "run", space, seeds=2, users_per_domain=3)])
    (table,) = TABLES["domains"](results)
    for row in table.rows:
        ranked = any(entry.rivals for entry in row[table.labels :] if entry)
        assert ranked == (row[table.labels - 1] != "malicious")
    assert any("(n=1)" in text for row in table.texts for text in row if "AT" in row)
    (chart,) = FIGURES["domains"][1](results.configs)
    assert "over 1 to 2 seeds" in chart.caption
