"""Paired differences, the tables of users, and the user's names, from real run folders."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from folders import Dictated, printed, trained
from scipy import stats
from support import ROOT

from fedrbn_ray import api
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.tables.kinds import TABLES, table_text
from fedrbn_ray.utils.errors import InputError

SMALL = {"rounds": 3, "warmup_rounds": 1, "attack_steps": 1, "image_size": 8, "batch_size": 8}
SMALL |= {"users_per_domain": 2, "epsilon": "2/255"}


def rows(*folders, kind="comparisons", names=(), compare=()):
    results = gather(folders, names, compare)
    (table,) = TABLES[kind](results)
    return list(csv.DictReader(io.StringIO(table_text(results, table, "csv"))))


@pytest.fixture(scope="module")
def run(digits_template, tmp_path_factory):
    space = "method: [fedrbn, fatbn]\nseed: [0, 1, 2]\nunseen_ratio: 0.3"
    flags = SMALL | {"data": str(digits_template), "users_per_domain": 3, "example_images": 6}
    return trained(tmp_path_factory.mktemp("compared") / "run", space, **flags)


def test_the_stored_outcomes_are_the_models_predictions(run):
    stored = api.load_run(run)
    dataset = (folder := gather([run]).runs[0]).dataset(folder.settings("fatbn_seed=1"), None)
    with np.load(run / "trials/fatbn_seed=1/outcomes.npz") as file:
        right = np.split(file["clean"], file["count"].cumsum()[:-1])
        for user, (start, count) in enumerate(zip(file["start"], file["count"], strict=True)):
            images = file["images"][start : start + count]
            x = torch.tensor(dataset.images[images]) / 255
            predicted = stored.model(user, trial="fatbn_seed=1")(x).argmax(1).numpy()
            assert (right[user] == (predicted == dataset.labels[images])).all()
            if user in (shown := file["example_user"].tolist()):
                clean, attacked = (
                    file[f"example_{n}"][shown.index(user)] for n in ("clean", "attacked")
                )
                assert (clean == dataset.images[images[0]].transpose(1, 2, 0)).all()
                assert np.abs(attacked.astype(int) - clean).max() == 2
    assert len(shown) == 6


def test_a_difference_is_that_of_the_tables_and_no_narrower_than_over_seeds(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    attacked = api.evaluate(run, ["fgsm", "pgd"], backend="local", check_samples=0)
    results = api.load_results(run)
    fgsm, attacked = "RA under FGSM at ε=2/255", attacked.query("attack == 'fgsm'")
    expected = {"RA": (results, "ra"), "worst RA": (results, "worst_ra"), "SA": (results, "sa")}
    expected[fgsm] = attacked, "ra"
    expected |= {f"unseen {name}": (t, f"unseen_{c}") for name, (t, c) in expected.items()}
    found = rows(run, compare=[("fatbn", "fedrbn")])
    assert [row["measure"] for row in found] == [*expected]
    for row, (table, column) in zip(found, expected.values(), strict=True):
        ours, theirs = (table[column][table["method"] == m].to_numpy() for m in ("fatbn", "fedrbn"))
        assert float(row["difference"]) == pytest.approx((ours - theirs).mean())
        assert float(row["to"]) >= stats.ttest_rel(ours, theirs).confidence_interval().high - 1e-9
        assert (row["row"], row["seeds"], row["counts"]) == ("FATBN", "3", "seeds and images")
    least = min(found, key=lambda row: float(row["p"]))
    assert float(least["Holm p"]) == pytest.approx(min(1, 8 * float(least["p"])))


def test_what_an_interval_leaves_out_is_said(run, digits, tmp_path):
    one = trained(tmp_path / "one", "method: [fedrbn, fatbn]", data=str(digits), **SMALL)
    assert rows(one)[0]["counts"] == "images" and "how much training" in rows(one)[0]["table notes"]
    old = shutil.copytree(run, tmp_path / "old", ignore=shutil.ignore_patterns("outcomes.npz"))
    assert rows(old)[0]["counts"] == "seeds"
    assert "leave out the choice of test images" in rows(old)[0]["table notes"]
    first, *_ = rows(ROOT / "tests/fixtures/format_1")
    assert first["difference"] and not first["p"] and "gives no interval" in first["table notes"]


@pytest.mark.parametrize("fault", ["cut", "another trial's"])
def test_outcomes_that_do_not_fit_are_refused(run, tmp_path, fault):
    run = shutil.copytree(run, tmp_path / "run")
    other = (run / "trials/fatbn_seed=1/outcomes.npz").read_bytes()
    (run / "trials/fatbn_seed=0/outcomes.npz").write_bytes(other[: 99 if fault == "cut" else None])
    with pytest.raises(InputError, match=r"fatbn_seed=0/outcomes.npz .*; delete it"):
        rows(run)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    space = "method: [fedrbn, fatbn]\nlambda: [0, 0.5]\nat_ratio: [0.2, 0.6]"
    run = Dictated(tmp_path_factory.mktemp("grid") / "run", space, seeds=2)
    for trial in run.trials:
        s = trial.settings
        ra = 50 * s.at_ratio + (20 + 10 * s.lambda_ if s.method == "fedrbn" else 10) + s.seed
        run.finish(trial, ra, val=50 + (s.method == "fedrbn" and not s.lambda_))
    return run.path


def differences(*folders, **options):
    found = (row for row in rows(*folders, **options) if row["measure"] == "RA")
    return [float(row["difference"]) for row in found]


def test_rows_meet_those_with_the_same_users_or_the_one_that_is_meant(grid):
    assert differences(grid) == [-5, 10, -5, 10]  # By validation, although another tests better.
    assert differences(grid, compare=[("fedrbn", "fatbn")]) == [10, 10, 15, 15]
    assert differences(grid, compare=[("FedRBN λ=0.5 at-ratio=20%", "fatbn at_ratio=0.6")]) == [-5]
    names = [("fedrbn lambda=0.5", "Ours")]
    assert differences(grid, names=names, compare=[("Ours", "fatbn")] * 2) == [15, 15]


def test_other_seeds_are_paired_in_order_and_unseen_domains_are_averaged(tmp_path):
    first = Dictated(tmp_path / "a", "method: fatbn", seeds=2).finish_all(lambda s: s.seed)
    second = Dictated(tmp_path / "b", "method: fatavg", seeds=3, seed=1).finish_all(
        lambda s: s.seed
    )
    row, _ = rows(first, second, compare=[("fatbn", "fatavg")])
    assert (row["difference"], row["seeds"]) == ("-1.0", "2") and "in order" in row["table notes"]
    turns = Dictated(tmp_path / "c", "unseen", domains=("a", "bbb"), seeds=2)
    turns.finish_all(lambda s: 30 + len(s.unseen_domains[0]) * (s.method == "fatbn"))
    assert differences(turns.path, compare=[("fatbn", "fatavg")]) == [2]
    assert differences(turns.path, compare=[("fatbn unseen_domains=bbb", "fatavg")]) == [3]
    assert "FATBN 11.0 ± 0.0 70.0 ± 0.0 13.0 ± 0.0 70.0 ± 0.0 12.0 ± 0.0 70.0 ± 0.0" in printed(
        turns.path, kind="unseen"
    )


def test_rows_meet_across_versions_of_ones_code_only_if_both_are_named(tmp_path):
    def with_model(digest, more):
        run = Dictated(tmp_path / digest, "method: [fatbn, fatavg]", seeds=2)
        file = run.finish_all(lambda s: 10 + more * len(s.method)) / "manifest.json"
        manifest = json.loads(file.read_text())
        for trial in manifest["trials"].values():
            trial["code"] = {"mine.py:net": digest * 20}
        file.write_text(json.dumps(manifest))
        return run.path

    both = with_model("a", 1), with_model("b", 3)
    assert differences(*both, compare=[("fatavg", "fatbn")]) == [1, 3]
    assert differences(*both) == [-1]
    new, old = "fatbn version=bbbbbb", "fatbn version=aaaaaa"
    assert differences(*both, compare=[(new, old)]) == [10]
    assert differences(*both, names=[(new, "New"), (old, "Old")], compare=[("New", "Old")]) == [10]
    with pytest.raises(InputError, match="give version= in both"):
        rows(*both, compare=[(new, "fatbn")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"compare": [("fedrbm", "fatbn")]},
            "no row with the method fedrbm; those rows have fedrbn",
        ),
        ({"compare": [("fedrbn lamda=1", "fatbn")]}, "did you mean 'lambda'"),
        ({"compare": [("fatbn", "fatbn")]}, "must be different rows"),
        ({"compare": [("fatbn lambda=0", "fedrbn")]}, "those rows do not read it"),
        ({"names": [("'", "x")]}, "cannot read"),
        ({"names": [("fatbn", " ")]}, "empty name"),
        (
            {"names": [("fedrbn lambda=0", "A"), ("fedrbn lambda=0.5", "A")]},
            "two rows the one name",
        ),
    ],
)
def test_rows_that_are_not_there_are_refused(grid, options, message):
    with pytest.raises(InputError, match=message):
        rows(grid, **options)


def test_names_and_their_order_reach_every_table(grid):
    names = [("fatbn", "Base"), ("fedrbn lambda=0.5", "Ours"), ("fedrbn", "Ablated")]
    for kind in ("summary", "users", "benchmark", "domains"):
        found = dict.fromkeys(row["method"] for row in rows(grid, kind=kind, names=names))
        assert [name.removesuffix(" λ=0") for name in found] == ["Base", "Ours", "Ablated"]


def test_the_worst_user_and_domain_are_each_seeds_own_and_never_unseen(run):
    users = api.load_run(run).users.query("method == 'fatbn'")
    seen, row = users.query("role != 'unseen'"), rows(run, kind="users")[1]
    expected = {
        "mean": seen["ra"].mean(),
        "worst user": seen.groupby("seed")["ra"].min().mean(),
        "worst domain": seen.groupby(["seed", "domain"])["ra"].mean().groupby("seed").min().mean(),
        **users.groupby("role")["ra"].mean(),
    }
    assert {name: float(row[f"RA {name}"]) for name in expected} == pytest.approx(expected)


def test_a_domains_column_has_its_own_unseen_users_alone(digits, tmp_path):
    flags = SMALL | {"unseen_domains": "USPS", "unseen_ratio": 0.4, "backend": "local"}
    flags["users_per_domain"] = 3
    unseen = (run := api.train(digits, out=tmp_path, **flags)).users.query("role == 'unseen'")
    (row,), means = rows(run.folder, kind="unseen"), unseen.groupby("domain")["sa"].mean()
    assert means["USPS"] != means["SVHN"]
    assert [float(row[f"{n} SA"]) for n in ("USPS", "training domains")] == [
        means["USPS"],
        means["SVHN"],
    ]


def test_at_domains_that_an_unseen_one_makes_the_same_keep_their_rows(tmp_path):
    space = "unseen_domains: each\nat_domains: ['a,b', all]\nmethod: fatbn"
    run = Dictated(tmp_path / "run", space, domains="abc")
    assert len(run.trials) == 5 and len(api.load_results(run.finish_all())) == 6
    some, every = rows(run.path, kind="unseen")
    assert some["users"] == "20% of users AT, in those of a,b that train" and every["mean RA"]


def test_no_interval_is_made_up_and_no_rows_meet_across_unseen_domains(tmp_path):
    first, second = (
        Dictated(
            tmp_path / domain, f"method: {method}", seeds=2, unseen_domains=domain
        ).finish_all()
        for method, domain in [("fatbn", "MNIST"), ("fatavg", "SVHN")]
    )
    assert not TABLES["comparisons"](gather([first, second]))
    row, *_ = rows(first, second, compare=[("fatbn", "fatavg")])
    assert row["row"].endswith("unseen MNIST") and not row["p"]
    assert "does not vary" in row["table notes"]
