"""What goes into a paper: LaTeX tables, figures for a column, and the paragraph on the set-up."""

import re
import shutil
import subprocess

import pytest
from folders import Dictated, printed
from matplotlib.text import Text

from fedrbn_ray.reporting.figures import charts, fonts
from fedrbn_ray.reporting.protocol import setup_text
from fedrbn_ray.reporting.report import FIGURES, pictures_of, write_report
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.tables.kinds import TABLES, table_text

AWKWARD = ("a_b&50%", "[a]--b <i>$#{\\}~^|*", "Ünï β")
FORTY = [f"hospital_{number:02}" for number in range(40)]


def results_of(run, ra=lambda s: 40 + len(s.method) + s.seed, names=()):
    return gather([run.finish_all(ra)], names, ())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex, with booktabs")
@pytest.mark.parametrize(("domains", "layout"), [(AWKWARD, "onecolumn"), (FORTY, "twocolumn")])
def test_all_of_it_compiles_within_the_page(tmp_path, monkeypatch, domains, layout):
    space = "method: [fedrbn, fatbn]\ntest_bn: [adv, clean]\nunseen_ratio: [0, 0.2]"
    run = Dictated(
        tmp_path / "run",
        space,
        domains=domains,
        threat_model="released",
        at_domains=1,
        at_ratio=1,
        seeds=2,
    )
    monkeypatch.setattr(charts, "_MOST_FIGURES", 1)
    run.finish_all(lambda s: 40 + len(s.method) + s.seed)
    assert not write_report(gather([run.evaluated()], [("fatbn", "#1 $ours_ρ")], ()))  # noqa: RUF001
    files = sorted(file.stem for file in (run.path / "report").glob("*.tex"))
    assert {*files} == {*TABLES, "figures", "setup"} - {"corruptions"}
    start = (
        rf"\documentclass[{layout}]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}"
    )
    body = [rf"\input{{{name}}}\clearpage" for name in files if name != "setup"]
    body.append(r"\sloppy\input{setup}\end{document}")
    (run.path / "report/a.tex").write_text("\n".join([start, *body]))
    argv = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a.tex"]
    done = subprocess.run(argv, cwd=run.path / "report", capture_output=True, errors="replace")
    assert done.returncode == 0 and not re.search("Overfull|too large", done.stdout), done.stdout


def test_the_best_is_bold_among_rows_with_the_same_users_and_the_caption_has_the_protocol(tmp_path):
    run = Dictated(tmp_path / "run", "method: [fatbn, fatavg, trades]\nat_ratio: [0.2, 1]", seeds=2)
    results = results_of(
        run, lambda s: 50 * s.at_ratio + len(s.method) + 0.01 * (s.method == "trades")
    )
    tex = table_text(results, *TABLES["summary"](results), "tex")
    assert re.findall(r"textbf\{([\d.]+)", tex) == ["16.0", "56.0", "16.0", "56.0"]
    (caption,) = re.findall(r"\\caption\{(.*)\}", tex)
    for part in (
        "builtin (2-domain)",
        "PGD-7",
        "small', 20 rounds",
        "2 of 10",
        "validation",
        "2 seeds",
    ):
        assert part in caption


def test_only_a_figure_under_the_released_threat_model_has_its_warning(tmp_path, monkeypatch):
    for kind in {*FIGURES} - {"cost"}:
        monkeypatch.delitem(FIGURES, kind)
    run = Dictated(tmp_path / "run", "method: [fatbn, fatavg]\nthreat_model: [pixel, released]")
    write_report(results_of(run))
    pixel, released = re.findall(r"\\caption.*", (run.path / "report/figures.tex").read_text())
    assert "dark pixels" in released and "dark pixels" not in pixel


def test_forty_domains_are_rows_and_the_csv_keeps_its_columns(tmp_path):
    results = results_of(Dictated(tmp_path / "run", "method: [fatbn, fatavg]", domains=FORTY))
    lines = printed(tmp_path / "run", kind="domains")
    assert lines[2] == "method users RA SA" and "hospital_39 fatavg ST 36.0 80.0" in lines
    (table,) = TABLES["domains"](results)
    assert "hospital_39 RA,hospital_39 RA std" in table_text(results, table, "csv")
    assert table_text(results, table, "md").count("**46.0**") == 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["domains", "at_domain"])
def test_forty_domains_have_labels_that_do_not_touch(tmp_path, kind):
    space = "method: [fatbn, fatavg, fedrbn]" + (
        "\nat_domains: each" if kind == "at_domain" else ""
    )
    results, found = results_of(Dictated(tmp_path / "run", space, domains=FORTY)), []
    with charts.styled(charts._IN_A_COLUMN):
        for chart in FIGURES[kind][1](results.configs):
            chart.figure.draw_without_rendering()
            labels = chart.figure.axes[0].get_yticklabels()
            boxes = [label.get_window_extent() for label in labels]
            assert all(box.count_overlaps(boxes) == 1 and box.x0 >= 0 for box in boxes)
            texts = [text for text in chart.figure.findobj(Text) if text.get_text()]
            assert (
                min(text.get_fontsize() for text in texts) >= 7
                and chart.figure.get_figheight() < 8.5
            )
            found += [label.get_text() for label in labels]
    assert found == FORTY


def test_figures_are_vectors_of_a_columns_width_whose_series_differ_in_grey(tmp_path):
    space = "method: [fedrbn, fatbn, fatavg, fatprox]\nlambda: [0, 1]\ntemperature: [0.1, 1]"
    results = results_of(Dictated(tmp_path / "run", space))
    for kind in ("lambda", "cost", "learning", "domains"):
        pdf = pictures_of(results, kind)[0].files["pdf"]
        assert (
            b"/MediaBox [ 0 0 234 " in pdf and b"/Subtype /Image" not in pdf and b"Type3" not in pdf
        )
        chart = next(FIGURES[kind][1](results.configs))
        lines = [line for line in chart.figure.axes[0].lines if line.get_label()[0] == "F"]
        assert (
            len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in lines})
            == len(lines)
            >= 5
        )
    assert all(len({charts.look(k)[part] for k in range(20)}) == 20 for part in range(3))


def test_a_name_beyond_the_font_gets_another_or_a_warning(tmp_path, monkeypatch):
    results = results_of(Dictated(tmp_path / "run", "method: fatbn", domains=("数字", "b")))
    if not fonts.font_warnings(results.configs):  # This machine has such a font.
        pdf = pictures_of(results, "domains")[0].files["pdf"]
        assert len({*re.findall(rb"/BaseFont /(\S+)", pdf)}) == 2 and b"LastResort" not in pdf
    monkeypatch.setattr(fonts, "_fonts", fonts._fonts.__wrapped__)
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    font, latex = write_report(results)
    assert "no font can draw 数字" in font and "XeLaTeX" in latex
    assert font in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_the_set_up_tells_every_setting_that_is_not_the_default(tmp_path):
    flags = {"label_skew": "dirichlet", "server_optimizer": "yogi", "lr": 0.03, "unseen_ratio": 0.2}
    results = results_of(
        Dictated(tmp_path / "run", "lambda", seeds=3, **flags), names=[("fedrbn", "Ours")]
    )
    text = setup_text(results.configs)
    for part in (
        "2 domains (MNIST, SVHN) and 10 classes, at 28×28 pixels",
        "with Ours or FATBN, for 20 rounds of 1 local epoch by all users",
        "learning rate of 0.03",
        "hold out 20% of each training domain's users",
        "Ours has λ = 0, 0.25, 0.5, 0.75 or 1; temperature 0.01",
        "label skew dirichlet",
        "label concentration 0.5",
        "server optimizer yogi",
        "over 3 seeds (0, 1, 2)",
    ):
        assert part in text
