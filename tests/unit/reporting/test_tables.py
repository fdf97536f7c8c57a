import csv
import io
import shutil
import subprocess

import pytest
from folders import Dictated, printed

from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.tables import TABLES, table_text

AWKWARD = ("=1+1", "[a]_b & <i>%$#{\\}~^|*")


def text(folder, kind, suffix):
    results = gather([folder])
    return table_text(results, TABLES[kind](results)[0], suffix)


def by_settings(s):
    """Tens tell the AT setting, ones λ, and seeds lie 1 apart."""
    column = {(1, "all"): 10, (0.2, "all"): 20, (1, "up-to-1"): 30}[s.at_ratio, s.at_domains]
    return column + (4 * s.lambda_ if s.method == "fedrbn" else 7) + s.seed - 1


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    run = Dictated(tmp_path_factory.mktemp("t") / "run", "benchmark", seeds=3, preset="digits")
    return run.finish_all(by_settings)


def test_the_benchmark_has_the_papers_shape_and_its_figures_under_ours(benchmark):
    lines = printed(benchmark, kind="benchmark")
    assert lines[2:4] == ["All 20% MNIST", "method source RA SA T RA SA T RA SA T"]
    assert lines[7:9] == [
        "FedRBN λ=0.5 ours 14.0 ± 1.0 80.0 ± 0.0 0.73 22.0 ± 1.0 80.0 ± 0.0 0.29 32.0 ± 1.0 "
        "80.0 ± 0.0 0.46",
        "FedRBN λ=0.5 published 62.0 84.9 7.4 55.8 87.3 2.9 58.5 86.5 2.9",
    ]
    names = [line.partition(" ours")[0] for line in lines if " ours " in line][3:8]
    assert names == ["FATAvg+DBN", "FATBN", "FATAvg", "FATProx", "FedRob"]
    assert "20%: 4 of 20 users AT, in every domain." in lines
    assert (
        "ours first: domains MNIST, SVHN vs MNIST, SVHN, USPS, SynthDigits, MNIST_M; "
        "smallest domain's pool 100 vs 2229; threat_model pixel vs released. "
    ) in lines[-1]


def test_csv_holds_numbers_in_full(benchmark):
    ours, theirs, *_ = csv.DictReader(io.StringIO(text(benchmark, "benchmark", "csv")))
    assert [ours[f"20% RA{part}"] for part in ("", " std", " seeds")] == ["24.0", "1.0", "3"]
    assert (ours["All T"], theirs["20% RA"], theirs["20% RA std"]) == ("0.73370959872", "60.6", "")
    assert "Hong et al." in ours["table notes"]


def test_the_ablation_has_a_row_for_each_test_time_bn(tmp_path):
    run = Dictated(tmp_path / "run", "ablation", domains=("real", "sketch"), image_size=64)
    lines = printed(run.finish_all(by_settings), kind="ablation")
    assert lines[2:4] == ["All 20% real", "λ test BN weights source RA SA RA SA RA SA"]
    assert lines[11:17] == [
        "0.5 clean - ours 9.0 80.0 21.0 80.0 31.0 80.0",
        "0.5 clean - published 35.5 61.4 26.5 61.2 21.0 62.0",
        "0.5 adv uniform ours 10.0 80.0 22.0 80.0 32.0 80.0",
        "0.5 adv uniform published 35.7 61.6 27.5 61.3 26.4 64.0",
        "0.5 adv cosine ours 10.0 80.0 23.0 80.0 33.0 80.0",
        "0.5 adv cosine published 35.7 61.6 28.1 62.5 26.4 63.9",
    ]
    assert "fedrbn 0.5 adv 1 real ST - - 23.0 80.0" in printed(run.path, kind="domains")


def test_a_published_figure_stands_once_under_its_own_label(tmp_path):
    space = "weights: [cosine, uniform]\ntemperature: [0.01, 1]\ntest_bn: [adv, clean]"
    folder = Dictated(tmp_path / "run", space, at_ratio=1, at_domains=1).finish_all()
    assert printed(folder, kind="ablation")[5:14] == [
        "0.5 T=0.01 weights=cosine clean - ours 41.0 80.0",
        "0.5 T=1 weights=cosine clean - ours 41.0 80.0",
        "0.5 weights=uniform clean - ours 41.0 80.0",
        "0.5 clean - published 42.2 84.1",
        "0.5 weights=uniform adv uniform ours 40.0 80.0",
        "0.5 adv uniform published 51.5 87.2",
        "0.5 T=0.01 weights=cosine adv cosine ours 40.0 80.0",
        "0.5 T=1 weights=cosine adv cosine ours 40.0 80.0",
        "0.5 adv cosine published 58.5 86.5",
    ]
    published = [line for line in printed(folder, kind="benchmark") if " published " in line]
    assert published == ["FedRBN λ=0.5 published 58.5 86.5 2.9"]


def test_a_heading_says_when_ours_is_not_the_papers_setting(tmp_path):
    run = Dictated(tmp_path / "run", "benchmark", domains=("SVHN", "USPS"), users_per_domain=2)
    assert (
        printed(run.finish_all(), kind="benchmark")[2] == "All 50% (paper: 20%) SVHN (paper: MNIST)"
    )


def test_the_best_row_is_chosen_among_the_same_users(tmp_path):
    run = Dictated(tmp_path / "run", "users_per_domain: [5, 10]\nlr: [1, 2]")
    for trial, val in zip(run.trials, (10, 20, 40, 30), strict=True):
        run.finish(trial, 0, val)
    assert [line.split()[-3] for line in printed(run.path)[4:8]] == [
        "10.0",
        "*20.0",
        "*40.0",
        "30.0",
    ]


def test_results_from_two_kinds_of_device_say_so(tmp_path):
    run = Dictated(tmp_path / "run", "method: fatbn", seeds=2)
    for trial, device in zip(run.trials, ("cpu", "cuda"), strict=True):
        run.finish(trial, 40, device=device)
    assert "fedrbn-ray 1 on cpu and fedrbn-ray 1 on cuda" in printed(run.path)[-1]


def test_an_unfinished_table_says_what_is_missing(tmp_path):
    run = Dictated(tmp_path / "run", "benchmark", seeds=2, method="fatbn")
    for trial in run.trials[:3]:
        run.finish(trial, 40)
    lines = printed(run.path, kind="benchmark")
    assert lines[5] == "FATBN ours 40.0 ± 0.0 80.0 ± 0.0 0.0041 40.0 (n=1) 80.0 (n=1) 0.0012 - - -"
    assert "22 of the paper's 24 entries have no result of ours." in lines
    assert all("Unfinished: fatbn" in text(run.path, "benchmark", s) for s in ("csv", "md", "tex"))


def test_folders_are_averaged_only_where_nothing_but_the_seed_differs(tmp_path):
    def run(name, ra, **flags):
        return Dictated(tmp_path / name, "method: fatbn", **flags).finish_all(lambda _: ra)

    first, moved = run("first", 10), run("moved", 20, seed=1, data="elsewhere", **{"lambda": 1})
    others = run("lr", 90, seed=2, lr=1), run("pixels", 70, seed=3, pixels="f" * 64)
    lines = printed(first, moved, *others, run("again", 50), first)
    assert [line.partition(" 80.0")[0] for line in lines[4:7]] == [
        "fatbn builtin 0.1 2 15.0 ± 7.1",
        "fatbn builtin 1 1 90.0",
        "fatbn builtin (ffffffff) 0.1 1 70.0",
    ]
    assert lines[-1].startswith("1 result") and "scores differ for fatbn_seed=0" in lines[-1]


@pytest.mark.parametrize("kind", TABLES)
def test_every_table_says_when_the_threat_model_is_released(tmp_path, benchmark, kind):
    (run := Dictated(tmp_path / "run", "ablation", threat_model="released")).finish_all()
    folder = run.evaluated()
    assert all("clips normalised images" in text(folder, kind, s) for s in ("csv", "md", "tex"))
    assert "Threat model 'released'" in printed(folder, kind=kind)[-1]
    assert "Threat model 'released'" not in "".join(printed(benchmark, kind=kind))


def test_names_stay_text(tmp_path):
    folder = Dictated(tmp_path / "run", "at_domain", domains=AWKWARD).finish_all()
    assert ",'=1+1," in text(folder, "summary", "csv")
    assert r"| \[a\]\_b \& \<i\>%\$#{\\}\~^\|\* |" in text(folder, "summary", "md")
    assert any(AWKWARD[1] in line for line in printed(folder))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex, with booktabs")
def test_the_latex_compiles_within_the_page(tmp_path, benchmark):
    flags = {"domains": AWKWARD, "threat_model": "released"}
    (run := Dictated(tmp_path / "run", "ablation", **flags)).finish_all()
    awkward = run.evaluated()
    tables = [text(benchmark, "benchmark", "tex"), *(text(awkward, kind, "tex") for kind in TABLES)]
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "a.tex").write_text("\n".join([document, *tables, r"\end{document}"]))
    argv = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a.tex"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
