"""What the figures draw, and the report that holds them."""

import re
import runpy
import sys

import numpy as np
import pandas as pd
import pytest
from folders import Dictated, trained
from processes import command, succeed
from support import ROOT

from fedrbn_ray.federated.reports import RoundReport, Score
from fedrbn_ray.reporting.report import FIGURES
from fedrbn_ray.reporting.results import gather

SMALL = {"rounds": 2, "warmup_rounds": 0, "attack_steps": 1, "image_size": 8, "max_train": 40}
SMALL["batch_size"] = 4  # With one batch a round, no loss would show a calibrated step.


def charts(folder, kind):
    return list(FIGURES[kind][1](gather([folder]).configs))


def lines(chart, panel=0):
    drawn = chart.figure.axes[panel].lines
    return {
        line.get_label(): line.get_xydata().tolist() for line in drawn if line.get_label()[0] != "_"
    }


def test_lambda_is_a_curve_of_means_with_the_baseline_as_a_level(tmp_path):
    run = Dictated(tmp_path / "run", "lambda", seeds=2)
    (chart,) = charts(run.finish_all(lambda s: 40 + 8 * s.lambda_ + 2 * s.seed), "lambda")
    assert lines(chart) == {
        "FedRBN": [[0, 41], [0.25, 43], [0.5, 45], [0.75, 47], [1, 49]],
        "FATBN": [[0, 45], [1, 45]],
    }
    assert {y for _, y in lines(chart, 1)["FedRBN"]} == {80}
    (bars,) = chart.figure.axes[0].collections
    assert bars.get_segments()[0][:, 1] == pytest.approx([41 - 2**0.5, 41 + 2**0.5])


def test_the_at_share_is_the_real_one_and_both_curves_start_from_the_shared_trial(tmp_path):
    run = Dictated(tmp_path / "run", "at_ratio", domains="abcd", method="fatbn")
    for trial in run.trials:
        run.finish(trial, trial.at_users)
    three, every = (lines(chart)["FATBN"] for chart in charts(run.path, "at_ratio"))
    assert three == [[0, 0], [0.2, 3], [0.6, 9], [0.8, 12], [1, 15]]
    assert every == [[0, 0], [0.2, 4], [0.6, 12], [0.8, 16], [1, 20]]


def test_a_curve_with_one_finished_point_is_drawn(tmp_path):
    run = Dictated(tmp_path / "run", "method: [fatavg, fatbn]\nat_ratio: [0.2, 1]")
    for trial in run.trials[:3]:
        run.finish(trial, 40)
    assert lines(*charts(run.path, "at_ratio"))["FATBN"] == [[0.2, 40]]


def test_temperature_is_logarithmic_with_uniform_weights_as_a_level(tmp_path):
    run = Dictated(tmp_path / "run", "temperature")
    (chart,) = charts(run.finish_all(lambda s: s.temperature), "temperature")
    assert lines(chart)["FedRBN λ=0.5 weights=cosine"] == [[t, t] for t in (0.001, 0.01, 0.1, 1)]
    assert (
        "FedRBN λ=0.5 weights=uniform" in lines(chart)
        and chart.figure.axes[0].get_xscale() == "log"
    )


def test_each_at_domain_and_each_cost_has_its_own_score(tmp_path):
    run = Dictated(tmp_path / "run", "at_domain", method="fatbn")
    folder = run.finish_all(lambda s: len(s.at_domains[0]))
    assert lines(*charts(folder, "at_domain")) == {"FATBN": [[5, 0], [4, 1]]}
    drawn = charts(folder, "cost")[0].figure.axes[0].lines
    points = [point for line in drawn for point in line.get_xydata().tolist()]
    assert points == [[run.trials[0].macs, 5], [run.trials[1].macs, 4]]


def test_unfinished_learning_curves_average_only_the_rounds_that_all_seeds_have(tmp_path):
    run = Dictated(tmp_path / "run", "method: [fatbn, fatavg]", seeds=3, eval_every=1)
    for seed, round_ in [(0, 1), (0, 2), (1, 1)]:
        report = RoundReport(round_, 1, {"clean": 1}, Score(10 * round_ + seed, 0))
        run.folder.on_round(run.trials[seed], report)
    assert lines(*charts(run.path, "learning")) == {"FATBN (unfinished)": [[1, 10.5]]}
    assert "0 of 6 trials" in report_of(run.path)


def report_of(*folders):
    succeed(command("report", *folders))
    return (folders[0] / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        *((name, name) for name in ("at_ratio", "temperature", "at_domain")),
        *((name, "lambda") for name in ("joint", "ablation", "benchmark")),
    ],
)
@pytest.mark.slow
def test_every_space_trains_and_has_its_figure(digits, tmp_path, space, kind):
    folder = trained(tmp_path / "run", space, data=str(digits), **SMALL)
    results = gather([folder])
    assert all(len(config.finished[0].users) == config.users == 10 for config in results.configs)
    assert results.runs[0].rounds.groupby("trial")["clean_loss"].last().nunique() > 2
    assert charts(folder, kind)


@pytest.fixture(scope="module")
def sweep(digits_template, tmp_path_factory):
    space = tmp_path_factory.mktemp("figures") / "space.yaml"
    space.write_text(
        "grids:\n- {lambda: [0, 1], test_bn: [adv, clean]}\n- {lambda: 0, temperature: 1}\n"
        "- {lambda: 0, at_ratio: 1, at_domains: [all, each]}"
    )
    return trained(space.parent / "run", str(space), data=str(digits_template), **SMALL)


def test_the_heat_map_shows_the_stored_weights(sweep):
    chart, *_ = charts(sweep, "alpha")
    trial = gather([sweep]).configs[0].finished[0].trial
    stored = pd.read_csv(sweep / "trials" / trial / "alpha.csv", index_col=0)
    assert (stored.index.tolist(), stored.columns.tolist()) == (
        [1, 2, 3, 4, 6, 7, 8, 9],
        ["0", "5"],
    )
    assert np.allclose(stored.sum(axis=1), 1)
    assert np.allclose(chart.figure.axes[0].images[0].get_array(), stored)


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("analysis/*.py")))
def test_every_analysis_script_gives_its_table_or_figure(sweep, script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, str(sweep)])
    monkeypatch.setattr("fedrbn_ray.reporting.figures.charts._MOST_FIGURES", 1)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "analysis" / script), run_name="__main__")
    output = capsys.readouterr().out
    if "table" in script:
        assert re.search(r"RA +SA|measure +difference", output)
    else:
        png, pdf = (sweep / name for name in output.splitlines()[:2])
        assert png.read_bytes()[1:4] == b"PNG" and pdf.read_bytes()[1:4] == b"PDF"


def test_the_report_is_self_contained_escaped_and_free_of_earlier_figures(tmp_path):
    domains = ("<script>", "$x_$")
    first = Dictated(tmp_path / "a", "lambda: 0", domains=domains).finish_all()
    second = Dictated(tmp_path / "b", "lambda: 1", domains=domains).finish_all()
    html = report_of(first, second)
    assert html.count("<script>") == 1 and "&lt;script&gt;" in html
    assert {link[:1] for link in re.findall(r'(?:src|href)="(?!data:)([^"]*)', html)} == {"#"}
    assert html.count("<img") == len(list(first.glob("report/*.png"))) == 4
    assert not (second / "report.html").exists()

    (first / "report/mine.png").touch()
    report_of(first)
    assert {p.stem for p in first.glob("report/*.png")} == {"learning", "domains", "mine"}
