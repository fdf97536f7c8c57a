import csv
import io

import pytest
from folders import Dictated, printed

from fedrbn_ray.config.catalogue import DOMAINS
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.tables.kinds import TABLES, table_text

AWKWARD = ("=1+1", "[a]_b & <i>%$#{\\}~^|*")
DIGITS = {"domains": DOMAINS["digits"], "images": (7430, 1860), "preset": "digits"}
AS_PUBLISHED = DIGITS | {"threat_model": "released"}
CIFAR10 = {
    "domains": ["cifar10"],
    "images": (50_000, 10_000),
    "classes": [
        "airplane",
        "automobile",
        "bird",
        "cat",
        "deer",
        "dog",
        "frog",
        "horse",
        "ship",
        "truck",
    ],
    "preset": "cifar10-sfat",
}


def text(folder, kind, suffix):
    results = gather([folder])
    return table_text(results, TABLES[kind](results)[0], suffix)


def by_settings(s):
    """Tens tell the AT setting, ones λ, and seeds lie 1 apart."""
    column = {(1, "all"): 10, (0.2, "all"): 20, (1, "up-to-1"): 30}[s.at_ratio, s.at_domains]
    return column + (4 * s.lambda_ if s.method == "fedrbn" else 7) + s.seed - 1


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    run = Dictated(tmp_path_factory.mktemp("t") / "run", "benchmark", seeds=3, **AS_PUBLISHED)
    return run.finish_all(by_settings)


def test_the_benchmark_has_the_papers_shape_and_its_figures_under_ours(benchmark):
    lines = printed(benchmark, kind="benchmark")
    assert lines[2:4] == ["All 20% MNIST", "method source RA SA T RA SA T RA SA T"]
    assert lines[7:9] == [
        "FedRBN λ=0.5 ours 14.0 ± 1.0 80.0 ± 0.0 7.3 22.0 ± 1.0 80.0 ± 0.0 2.9 32.0 ± 1.0 "
        "80.0 ± 0.0 2.9",
        "FedRBN λ=0.5 published 62.0 84.9 7.4 55.8 87.3 2.9 58.5 86.5 2.9",
    ]
    names = [line.partition(" ours")[0] for line in lines if " ours " in line][3:8]
    assert names == ["FATAvg+DBN", "FATBN", "FATAvg", "FATProx", "FedRob"]
    assert "20%: 10 of 50 users AT, in every domain." in lines
    assert lines[-2].startswith("Published: Hong et al., AAAI 2023, on Digits.")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"threat_model": "pixel"}, "threat_model pixel vs released"),
        ({"domains": ("MNIST", "SVHN")}, "domains MNIST, SVHN vs MNIST, SVHN, USPS, "),
        ({"images": (100, 50)}, "smallest domain's pool 100 vs 2229"),
        ({"classes": "01"}, "classes 2 vs 10"),
        ({"rounds": 30}, "rounds 30 vs 500"),
        ({"model": "small"}, "model small vs digit-net"),
        ({"eval_attack_steps": 20}, "eval_attack_steps 20 vs "),
        ({"optimizer": "adam"}, "optimizer adam vs sgd"),
    ],
)
def test_nothing_published_stands_beside_another_protocol(tmp_path, change, reason):
    folder = Dictated(tmp_path / "run", "method: fatbn", **AS_PUBLISHED | change).finish_all()
    lines = printed(folder, kind="benchmark")
    assert not any(" published " in line and "Nothing" not in line for line in lines)
    assert any("Nothing published" in line and reason in line for line in lines)


def test_other_data_hears_nothing_of_the_paper(tmp_path):
    flags = AS_PUBLISHED | {"domains": ("plain", "inverted"), "method": "fedrbn"}
    folder = Dictated(tmp_path / "run", "ablation", **flags).finish_all()
    for kind in ("benchmark", "ablation"):
        assert "ours" in text(folder, kind, "md")
        assert "published" not in text(folder, kind, "md").lower()


def attack_rows(path, method, **change):
    (run := Dictated(path, f"method: {method}", **CIFAR10 | change)).finish_all()
    lines = printed(run.evaluated(epsilon=8 / 255, samples="all"), kind="attacks")
    return [line for line in lines if " all 5 users AT " in line]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"images": (10_000, 2000)},
        {"classes": "0123456789"},
        {"local_epochs": 1},
        {"test_set": "share"},
        {"epsilon": "4/255"},
    ],
)
def test_sfats_figures_stand_only_under_its_protocol(tmp_path, change):
    ours, *theirs = attack_rows(tmp_path / "run", "fatavg", **change)
    assert ours == "FATAvg all 5 users AT ours 80.0 40.0 40.0"
    assert theirs == ([] if change else ["FATAvg all 5 users AT published 58.13 32.56 40.06"])


def test_sfats_own_settings_are_part_of_its_protocol(tmp_path):
    ours = "SFAT all 5 users AT ours 80.0 40.0 40.0"
    theirs = "SFAT all 5 users AT published 63.36 37.14 44.82"
    assert attack_rows(tmp_path / "a", "sfat") == [ours, theirs]
    assert attack_rows(tmp_path / "b", "sfat", **{"method.rank": "previous"}) == [ours]


def with_table(kind, path, **flags):
    flags |= {"unseen_ratio": 0.2} if kind == "unseen" else {}
    (run := Dictated(path, "ablation", **flags)).finish_all()
    fog = {"name": "corruptions", "corruption": "fog", "severity": 1}
    return run.evaluated(**fog if kind == "corruptions" else {})


@pytest.mark.parametrize("kind", TABLES)
def test_every_table_names_its_attack(tmp_path, kind):
    flags = {"eval_attack_steps": 13, "eval_epsilon": "4/255", "eval_step_size": "1/255"}
    flags["test_set"] = "whole"
    folder = with_table(kind, tmp_path / "run", **flags)
    assert all("PGD-13 (step 0.25ε)" in text(folder, kind, suffix) for suffix in ("csv", "md"))
    assert "PGD-13 (step 0.25" in text(folder, kind, "tex")
    assert kind == "summary" or "test set whole" in text(folder, kind, "csv")


def test_csv_holds_numbers_in_full(benchmark):
    ours, theirs, *_ = csv.DictReader(io.StringIO(text(benchmark, "benchmark", "csv")))
    assert [ours[f"20% RA{part}"] for part in ("", " std", " seeds")] == ["24.0", "1.0", "3"]
    assert (ours["All T"], theirs["20% RA"], theirs["20% RA std"]) == ("7.3370959872", "60.6", "")
    assert "Hong et al." in ours["table notes"]


def test_the_ablation_has_a_row_for_each_test_time_bn(tmp_path):
    data = {"domains": DOMAINS["domainnet"], "images": (5000, 500), "preset": "domainnet"}
    # The control's cost would be found by training AlexNet, which takes a minute.
    run = Dictated(tmp_path / "run", "ablation", method="fedrbn", **data)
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
    assert "fedrbn 0.5 adv 1 real ST - - " + " ".join(["23.0 80.0"] * 5) in printed(
        run.path, kind="domains"
    )


def test_a_published_figure_stands_once_under_its_own_label(tmp_path):
    space = "weights: [cosine, uniform]\ntemperature: [0.01, 1]\ntest_bn: [adv, clean]"
    folder = Dictated(tmp_path / "run", space, at_ratio=1, at_domains=1, **AS_PUBLISHED)
    folder = folder.finish_all()
    assert printed(folder, kind="ablation")[5:14] == [
        "0.5 T=0.01 weights=cosine clean - ours 41.0 80.0",
        "0.5 clean - published 42.2 84.1",
        "0.5 T=1 weights=cosine clean - ours 41.0 80.0",
        "0.5 weights=uniform clean - ours 41.0 80.0",
        "0.5 weights=uniform adv uniform ours 40.0 80.0",
        "0.5 adv uniform published 51.5 87.2",
        "0.5 T=0.01 weights=cosine adv cosine ours 40.0 80.0",
        "0.5 adv cosine published 58.5 86.5",
        "0.5 T=1 weights=cosine adv cosine ours 40.0 80.0",
    ]
    published = [line for line in printed(folder, kind="benchmark") if "5 published " in line]
    assert published == ["FedRBN λ=0.5 published 58.5 86.5 2.9"]


def test_the_headings_give_the_real_share_and_domain(tmp_path):
    run = Dictated(tmp_path / "run", "benchmark", domains=("SVHN", "USPS"), users_per_domain=2)
    assert printed(run.finish_all(), kind="benchmark")[2] == "All 50% SVHN"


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
    run = Dictated(tmp_path / "run", "benchmark", seeds=2, method="fatbn", **AS_PUBLISHED)
    for trial in run.trials[:3]:
        run.finish(trial, 40)
    lines = printed(run.path, kind="benchmark")
    assert lines[5] == "FATBN ours 40.0 ± 0.0 80.0 ± 0.0 7.3 40.0 (n=1) 80.0 (n=1) 2.2 - - -"
    assert "22 of the paper's 24 entries have no result of ours." in lines
    assert all("Unfinished: fatbn" in text(run.path, "benchmark", s) for s in ("csv", "md", "tex"))


def test_folders_are_averaged_only_where_nothing_but_the_seed_differs(tmp_path):
    def run(name, ra, **flags):
        return Dictated(tmp_path / name, "method: fatbn", **flags).finish_all(lambda _: ra)

    first, moved = (
        run("first", 10),
        run("moved", 20, seed=1, data="elsewhere", preset="quick", **{"lambda": 1}),
    )
    others = run("lr", 90, seed=2, lr=1), run("pixels", 70, seed=3, pixels="f" * 64)
    lines = printed(first, moved, *others, run("again", 50), first)
    assert [line.partition(" 80.0")[0] for line in lines[4:7]] == [
        "fatbn builtin 0.1 2 15.0 ± 7.1",
        "fatbn builtin 1 1 90.0",
        "fatbn builtin (ffffffff) 0.1 1 70.0",
    ]
    assert lines[-1].startswith("1 result") and "scores differ for fatbn_seed=0" in lines[-1]


@pytest.mark.parametrize("kind", TABLES)
def test_every_table_says_when_the_threat_model_is_released(tmp_path, kind):
    folder = with_table(kind, tmp_path / "run", threat_model="released")
    assert all("clips normalised images" in text(folder, kind, s) for s in ("csv", "md", "tex"))
    assert "Threat model 'released'" in printed(folder, kind=kind)[-1]
    assert "Threat model 'released'" not in text(with_table(kind, tmp_path / "usual"), kind, "md")


def test_names_stay_text(tmp_path):
    folder = Dictated(tmp_path / "run", "at_domain", domains=AWKWARD).finish_all()
    assert ",'=1+1," in text(folder, "summary", "csv")
    assert r"| \[a\]\_b \& \<i\>%\$#{\\}\~^\|\* |" in text(folder, "summary", "md")
    assert any(AWKWARD[1] in line for line in printed(folder))


def test_users_whom_a_budget_of_0_makes_st_are_not_reported_as_at(tmp_path):
    run = Dictated(tmp_path / "run", "method: [fatbn, fedrbn]", at_ratio=1, attack_budgets="3,0")
    results = gather([run.finish_all()])
    assert TABLES["summary"](results)[0].title.endswith("users AT, by the budgets 3,0")
    assert not TABLES["benchmark"](results)
