"""Writing a run folder, and reading it back."""

import json
import shutil
import sys

import pytest
from folders import Dictated, as_format_1, printed, trained, without_figures
from processes import manifest, succeed, table
from support import ROOT

from fedrbn_ray import api, load_results
from fedrbn_ray.federated.reports import RoundReport
from fedrbn_ray.reporting.report import write_report
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.utils.errors import InputError


@pytest.fixture
def folder(tmp_path):
    """Learning rate 1 wins on the test data, and 2 on the validation data."""
    run = Dictated(tmp_path / "run", "lr: [1, 2]", seeds=3)
    for index, ra, val in [(3, 30, 70), (1, 54, 62), (0, 50, 60)]:
        run.finish(run.trials[index], ra, val)
    run.folder.on_failure(run.trials[4], "it [b]broke")
    run.folder.on_failure(run.trials[0], "too late to matter")
    assert not run.folder.finished
    return run.path


def test_only_seeds_are_averaged_and_validation_picks_the_best_row(folder):
    lines = printed(folder)
    assert lines[0] == "RA, SA and MACs with 2 of 10 users AT, in every domain"
    assert lines[2] == "method lambda lr seeds RA SA val MACs paper MACs"
    assert lines[4] == "fedrbn 0.5 1 2 52.0 ± 2.8 80.0 ± 0.0 61.0 802.72e6 1.65e9"
    assert lines[5] == "fedrbn 0.5 2 1 30.0 80.0 *70.0 802.72e6 1.65e9"
    assert lines[-2:] == [
        "Failed: fedrbn_lr=2_seed=1: it [b]broke",
        "Unfinished: fedrbn_lr=1_seed=2, fedrbn_lr=2_seed=2",
    ]
    assert manifest(folder)["trials"]["fedrbn_lr=1_seed=0"]["status"] == "finished"


def test_a_narrow_terminal_loses_no_digit(folder):
    assert printed(folder, width=30) == printed(folder, width=200)


def test_the_table_prints_in_an_ascii_locale(folder):
    argv = [sys.executable, ROOT / "analysis/results_table.py", folder]
    assert "52.0 ? 2.8" in succeed(argv, PYTHONIOENCODING="ascii").stdout


def test_results_are_in_the_order_of_the_space(folder):
    assert table(folder, "results")["ra"].tolist() == [50, 54, 30]


def test_load_results_keeps_every_digit_and_names_as_text(tmp_path):
    run = Dictated(tmp_path / "run", "at_domains: each", domains=("007", "NA"))
    results = load_results(str(run.finish_all(lambda settings: 0.1 + 0.2)))
    assert results[["at_domains", "ra"]].to_numpy().tolist() == [
        ["007", 0.1 + 0.2],
        ["NA", 0.1 + 0.2],
    ]
    with pytest.raises(ValueError, match=r"not a run folder.*did you mean .*\*"):
        load_results(tmp_path)


def test_a_half_written_line_is_left_out(folder):
    with (folder / "trials/fedrbn_lr=1_seed=0/rounds.jsonl").open("a") as file:
        file.write('{"trial": "fedrbn_lr=1_seed=0", "round": 2')
    assert gather([folder]).runs[0].rounds["round"].tolist() == [1, 1, 1]
    run = Dictated(folder, "lr: [1, 2]", seeds=3, rounds=30, resume=True)
    run.folder.on_round(run.trials[0], RoundReport(2, 1, {}, None))
    assert gather([folder]).runs[0].rounds["round"].tolist() == [1, 2, 1, 1]


def test_a_run_cannot_be_claimed_twice(folder):
    before = manifest(folder)
    with pytest.raises(InputError, match="already holds a run"):
        Dictated(folder, "lambda")
    assert manifest(folder) == before


def test_a_stored_format_1_run_opens_alone_and_beside_a_new_one(tmp_path):
    """The folder is a real run's, less its weights. Never write it again: migrate it."""
    old = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "old")
    assert load_results(old)["ra"].tolist() == [100, 100, 93.75, 100]
    assert set(load_results(old)["precision"]) == {"float32"}
    assert "fedrbn 1 adv 1 4/4 93.8 97.9 96.4 63.19e6 66.58e6" in printed(old)
    new = Dictated(tmp_path / "new", "method: fatbn").finish_all()
    results = gather([old, new])
    assert len({frozenset(config.settings) for config in results.configs}) == 1
    assert {config.settings["precision"] for config in results.configs} == {"float32"}
    for name in ("results.csv", "rounds.csv", "users.csv"):
        before, now = ((run / name).read_text().splitlines()[0] for run in (old, new))
        assert now.startswith(before)
    write_report(results)
    assert {"alpha.png", "learning.png", "domains.csv"} <= {p.name for p in old.glob("report/*")}


def test_a_newer_format_is_refused(folder):
    (folder / "manifest.json").write_text(json.dumps(manifest(folder) | {"format_version": 99}))
    with pytest.raises(InputError, match="needs a newer"):
        printed(folder)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("results.csv", ",", ";"), ("results.csv", ",54,", ",oops,"), ("manifest.json", "{", "[")],
)
def test_a_damaged_file_of_format_1_is_named(folder, file, old, new):
    as_format_1(folder)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=file):
        printed(folder)


def test_the_best_row_is_marked_within_each_task(tmp_path):
    run = Dictated(tmp_path / "run", "epsilon: [2/255, 8/255]\nlabel_skew: none\nlr: [1, 2]")
    for trial, val in zip(run.trials, [90, 80, 40, 50], strict=True):
        run.finish(trial, 40, val)
    stars = [word for line in printed(run.path)[4:8] for word in line.split() if "*" in word]
    assert stars == ["*90.0", "*50.0"]


def test_values_that_make_the_same_users_each_have_their_row(tmp_path):
    space = "at_ratio: [0.15, 0.2, 0.4]\ntest_bn: [adv, clean]"
    run = Dictated(tmp_path / "run", space)
    assert len(run.trials) == 2
    run.finish_all(lambda settings: 100 * settings.at_ratio, gap=0)
    expected = [[0.15, "adv", 15], [0.2, "adv", 15], [0.15, "clean", 16], [0.2, "clean", 16]]
    expected += [[0.4, "adv", 40], [0.4, "clean", 41]]
    written = (file := run.path / "results.csv").read_text()
    assert table(run.path, "results")[["at_ratio", "test_bn", "ra"]].to_numpy().tolist() == expected

    # As release 0.4 wrote it.
    as_format_1(run.path)
    lines = written.splitlines(keepends=True)
    file.write_text("".join(lines[:2] + lines[3:4] + lines[5:]))
    assert load_results(run.path)[["at_ratio", "test_bn", "ra"]].to_numpy().tolist() == expected
    Dictated(run.path, space, resume=True)
    assert file.read_text() == written


def without_each_key(value):
    for key in value if isinstance(value, dict) else ():
        yield {other: each for other, each in value.items() if other != key}
        yield from (value | {key: less} for less in without_each_key(value[key]))
    if isinstance(value, list) and value:
        yield from ([less, *value[1:]] for less in without_each_key(value[0]))


@without_figures()
@pytest.mark.slow
def test_a_manifest_that_lacks_any_one_key_is_read_or_named(digits, tmp_path):
    flags = {"data": str(digits), "rounds": 1, "users_per_domain": 2, "image_size": 8}
    path = trained(tmp_path / "run", "lambda: 1", **flags)
    refused = 0
    for less in without_each_key(manifest(path)):
        (path / "manifest.json").write_text(json.dumps(less))
        try:
            write_report(gather([path]))
            api.load_run(path).model(0)
        except (InputError, ValueError) as error:
            assert "manifest.json" in str(error) or "is another trial's" in str(error)
            refused += 1
    assert refused > 60
