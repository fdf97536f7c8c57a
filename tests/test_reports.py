import io
import json
import sys

import pytest
from processes import manifest, succeed, table
from support import ROOT, make_settings

from fedrbn_ray._errors import InputError
from fedrbn_ray._records import FinalReport, RoundReport, Score, Trial
from fedrbn_ray._reports.progress import Progress
from fedrbn_ray._reports.run_folder import RunFolder
from fedrbn_ray._reports.table import make_console, print_results


def trial(name, **values):
    settings = make_settings(**values)
    return Trial(name, settings, settings.model_dump(), 4, 1, 2 * 10**9, 3 * 10**12, (1,))


def final(ra, val):
    return FinalReport(5, "adv", Score(val, val), Score(ra, 80), [], [])


def printed(folder, **options):
    console = make_console(file=io.StringIO(), **options)
    print_results(console, folder)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


@pytest.fixture
def folder(tmp_path):
    """Learning rate 1 wins on the test data, and 2 on the validation data."""
    trials = [trial(f"t{lr}{seed}", lr=lr, seed=seed) for lr in (1, 2) for seed in (0, 1, 2)]
    run = RunFolder(tmp_path, trials, {"command": "tune"})
    for index, ra, val in [(3, 30, 70), (1, 54, 62), (0, 50, 60)]:
        run.on_finish(trials[index], final(ra, val), [])
    run.on_failure(trials[4], "it [b]broke")
    run.on_failure(trials[0], "too late to matter")
    assert not run.finished
    return tmp_path


def test_only_seeds_are_averaged_and_validation_picks_the_best_row(folder):
    lines = printed(folder)
    assert lines[0] == "method lambda lr seeds RA SA val MACs paper MACs"
    assert lines[2] == "fedrbn 0.5 1 2 52.0 ± 2.8 80.0 ± 0.0 61.0 2.00e9 3.00e12"
    assert lines[3] == "fedrbn 0.5 2 1 30.0 80.0 *70.0 2.00e9 3.00e12"
    assert lines[-2:] == ["Failed: t21: it [b]broke", "Unfinished: t12, t22"]


def test_a_narrow_terminal_loses_no_digit(folder):
    assert printed(folder, width=30) == printed(folder, width=200)


def test_the_table_prints_in_an_ascii_locale(folder):
    argv = [sys.executable, ROOT / "analysis/results_table.py", folder]
    assert "52.0 ? 2.8" in succeed(argv, PYTHONIOENCODING="ascii").stdout


def test_results_are_in_the_order_of_the_space(folder):
    assert table(folder, "results")["trial"].tolist() == ["t10", "t11", "t20"]


def test_a_table_says_when_the_threat_model_is_released(folder, tmp_path_factory):
    other, released = tmp_path_factory.mktemp("run"), trial("t", threat_model="released")
    RunFolder(other, [released], {"command": "train"}).on_finish(released, final(1, 1), [])
    assert "Threat model 'released'" in printed(other)[-1]
    assert "released" not in "".join(printed(folder))


def test_a_run_cannot_be_claimed_twice(folder):
    before = manifest(folder)
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder(folder, [trial("t")], {"command": "train"})
    assert manifest(folder) == before


def test_a_newer_format_is_refused(folder):
    (folder / "manifest.json").write_text(json.dumps(manifest(folder) | {"format_version": 99}))
    with pytest.raises(InputError, match="needs a newer"):
        printed(folder)


def test_progress_is_a_few_plain_lines_with_the_time_left(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    console, trials = make_console(file=io.StringIO()), [trial(name) for name in "abcd"]
    with Progress(console, trials, at_once=2) as progress:
        clock[0] = 10
        progress.on_start(trials[0])
        for round_ in range(1, 5):
            clock[0] += 5
            progress.on_round(trials[0], RoundReport(round_, 4, {}, None))
    assert console.file.getvalue().splitlines() == [
        "[0:00] starting Ray and the actors",
        "[0:10] round 0/80, 0/4 trials done",
        "[0:15] round 1/80, 0/4 trials done, about 3:18 left",
        "[0:30] round 4/80, 0/4 trials done, about 3:10 left",
    ]


def test_progress_on_a_terminal_redraws_in_place(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    console, only = make_console(file=io.StringIO(), force_terminal=True), trial("only")
    with Progress(console, [only], at_once=1) as progress:
        progress.on_start(only)
        progress.on_round(only, RoundReport(3, 1, {}, None))
    erase_line = "\x1b[2K"
    assert all(text in console.file.getvalue() for text in (erase_line, "only", "round 3/20"))
