"""Which trials `--reuse` takes from another run, and that their results are the same."""

import io
import json
import shutil
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
from folders import ABOUT, without_figures, writer
from pandas.testing import assert_frame_equal
from processes import TINY, command, manifest, succeed, table
from reference import check_against_one_process
from support import ROOT, make_settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedrbn_ray.config.request import Request
from fedrbn_ray.config.spaces import parse_space
from fedrbn_ray.datasets.loading import list_data
from fedrbn_ray.experiments.planning import Planner
from fedrbn_ray.experiments.reuse import Conditions, copy_checkpoint, find_matches
from fedrbn_ray.experiments.run import run_experiment
from fedrbn_ray.runs.checkpoint_file import read_checkpoint, write_checkpoint
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.tune import _run
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.paths import without_paths

FLAGS = {
    flag[2:].replace("-", "_"): value for flag, value in zip(TINY[::2], TINY[1::2], strict=True)
}
SPACE = "grids: [{lambda: [0.5, 1]}, {method: trades}]"
FIRST = "fedrbn_lambda=0.5_seed=0"


def tune(folder, name, space, data, *flags, **how):
    """In this process, unless `how` says where else."""
    (file := folder / f"{name}.yaml").write_text(space)
    flags = ["--space", file, "--data", data, "--out", folder / name, "--backend", "local", *flags]
    flags += ["--preset", "quick"]
    if how:
        return folder / name, succeed(command("tune", *TINY, *flags), **how).stdout
    with redirect_stdout(io.StringIO()) as output, without_figures():
        assert _run([*TINY, *map(str, flags)])
    return folder / name, output.getvalue()


@pytest.fixture(scope="module")
def earlier(digits_template, tmp_path_factory):
    return tune(tmp_path_factory.mktemp("reuse"), "earlier", SPACE, digits_template)[0]


@pytest.fixture
def copy(earlier, tmp_path):
    return shutil.copytree(earlier, tmp_path / "copy")


def test_a_reused_trial_gives_what_training_it_would(copy, digits, tmp_path):
    shutil.rmtree(copy / "trials/fedrbn_lambda=1_seed=0/checkpoints")
    # The same AT users by another share, on data that has moved, tested with a further BN.
    space = "at_ratio: 0.25\ngrids: [{lambda: [0.5, 1], test_bn: [clean, adv]}, {method: trades}]"
    out, printed = tune(tmp_path, "later", space, digits, "--reuse", copy)
    check_against_one_process(out)
    assert f"Reuse:  3 trial(s) of {copy}\n" in printed
    assert "Not reused, and so trained: fedrbn_lambda=1_seed=0 of" in printed
    notice = manifest(out)["trials"][FIRST]["notices"][0]
    assert notice.startswith(f"reused {FIRST} of {copy}, which trained with fedrbn-ray ")
    assert table(out, "results")["notes"].isna().all()

    before, after = (table(run, "rounds").set_index(["trial", "round"]) for run in (copy, out))
    # The very times, which no second training would give.
    kept = [FIRST, "trades_seed=0"]
    assert_frame_equal(before.loc[kept], after.loc[kept], check_like=True, check_exact=True)
    events = EventAccumulator(str(out / "tensorboard" / FIRST)).Reload()
    assert [event.step for event in events.Scalars("clean_loss")] == [1, 2, 3]


def matches(runs, data, flags=None, **changes):
    listing = list_data(str(data))
    planner = Planner(listing.domains, listing.classes, listing.labels)
    (trial,) = planner.plan([make_settings(**FLAGS | {"data": str(data)} | (flags or {}))])
    fingerprint = manifest(runs[0])["data"]["fingerprint"]
    conditions = replace(Conditions(listing, fingerprint, "cpu"), **changes)
    found, lines = find_matches([StoredRun(run) for run in runs], [trial], planner, conditions)
    return found.get(trial.name), trial, lines


@pytest.mark.parametrize(
    "flags",
    [
        *({"seed": 1}, {"rounds": 2}, {"rounds": 4}, {"lambda": 0.25}, {"lr": 0.05}),
        *({"eval_every": 1}, {"at_ratio": 0.5}, {"max_test": 8}, {"threat_model": "released"}),
        *({"method": "fatbn"}, {"method": "trades", "method.beta": 1}, {"weights": "uniform"}),
    ],
    ids=str,
)
def test_a_setting_that_matters_keeps_trials_apart(earlier, digits_template, flags):
    assert matches([earlier], digits_template, flags)[0] is None


def test_an_ignored_setting_does_not_and_the_first_run_wins(earlier, copy, digits_template):
    match, _, lines = matches([copy, earlier], digits_template, {"prox_mu": 1, "test_bn": "clean"})
    assert str(match) == f"{FIRST} of {copy}"
    assert lines[0] == f"Reuse:  1 trial(s) of {copy}"
    assert lines[1].startswith(f"Reuse:  0 trial(s) of {earlier} (passed over for other settings")


def edit(run, **changes):
    """The manifest has the settings too."""
    for file in (run / "manifest.json", run / "trials" / FIRST / "result.json"):
        stored = json.loads(file.read_text())
        for key, value in changes.items():
            if "trials" not in stored:
                stored[key] |= without_paths(value) if key == "settings" else value
            elif key == "settings":
                stored["trials"][FIRST][key] |= value
        file.write_text(json.dumps(stored))


def unfinish(run):
    (run / "trials" / FIRST / "result.json").unlink()


@pytest.mark.parametrize(
    ("stored", "now", "why"),
    [
        ({}, {"fingerprint": "0"}, "other data"),
        ({}, {"device": "cuda"}, "another kind of device"),
        ({"packages": {"fedrbn-ray": "0.2.0"}}, {}, "another release of fedrbn-ray"),
        ({"packages": {"torch": "1.0"}}, {}, "another release of torch"),
    ],
)
def test_other_conditions_are_named(copy, digits_template, stored, now, why):
    edit(copy, **stored)
    match, _, (line,) = matches([copy], digits_template, **now)
    assert match is None and line.endswith(f"0 trial(s) of {copy} (passed over for {why})")


def test_an_unfinished_trial_is_no_match(copy, digits_template):
    unfinish(copy)
    assert matches([copy], digits_template)[0] is None


@pytest.mark.parametrize(
    "own", [{"method": "own_code:Tunable"}, {"model": "own_code:no_bn", "method": "trades"}]
)
def test_own_code_is_never_reused(copy, digits_template, own):
    edit(copy, settings=own)
    match, _, (line,) = matches([copy], digits_template, own)
    assert match is None and "code of your own" in line


def new_run(earlier, trial):
    return writer(earlier.with_name("new"), [trial], ABOUT | {"data": manifest(earlier)["data"]})


def by_another_release(folder):
    (path,) = folder.glob("checkpoints/*")
    checkpoint, about = read_checkpoint(path.read_bytes())
    write_checkpoint(path, checkpoint, about | {"trained_with": ["fedrbn-ray 0.2.0"]})


def test_a_match_is_judged_by_what_trained_it(copy, digits_template):
    by_another_release(copy / "trials" / FIRST)
    match, trial, _ = matches([copy], digits_template)
    with pytest.raises(InputError, match="another release's"):
        copy_checkpoint(match, trial, new_run(copy, trial))


def test_a_trial_that_another_release_only_tests_says_so(copy, digits_template):
    by_another_release(copy / "trials" / FIRST)
    unfinish(copy)
    tune(copy.parent, copy.name, SPACE, digits_template, "--resume")
    first, *others = table(copy, "results")["notes"].fillna("")
    assert first.startswith("it trained with fedrbn-ray 0.2.0,") and others == ["", ""]


@pytest.mark.slow
def test_a_changed_checkout_reuses_nothing_and_remarks_on_a_resume(copy, digits_template, tmp_path):
    package = shutil.copytree(ROOT / "fedrbn_ray", tmp_path / "checkout/fedrbn_ray")
    checkout = {"cwd": package.parent, "PYTHONPATH": str(package.parent)}
    asked = tmp_path, "later", SPACE, digits_template, "--reuse", copy, "--dry-run"
    (package / ".#train.py").symlink_to("an editor's lock")
    assert "Reuse:  3 trial(s)" in tune(*asked, **checkout)[1]

    with (package / "methods/fedrbn.py").open("a") as file:
        file.write("EDITED = True\n")
    printed = tune(*asked, **checkout)[1]
    assert f"0 trial(s) of {copy} (passed over for a change to fedrbn-ray's source)" in printed

    unfinish(copy)
    printed = tune(tmp_path, copy.name, SPACE, digits_template, "--resume", **checkout)[1]
    first, *others = table(copy, "results")["notes"].fillna("")
    before = manifest(copy)["packages"]["fedrbn-ray-source"]
    assert f"(source {before})" in first and others == ["", ""]
    assert "These results come from 2 versions of the code of fedrbn-ray" in printed


def test_code_that_only_the_manifest_names_is_not_run(copy, digits_template, tmp_path):
    (code := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(copy, settings={"method": f"{code}:Trap"})
    assert matches([copy], digits_template)[0] is None and not (tmp_path / "ran").exists()


def test_nothing_is_taken_from_a_damaged_match(copy, digits_template):
    (file,) = copy.glob(f"trials/{FIRST}/checkpoints/*")
    file.write_bytes(file.read_bytes()[:-9])
    match, trial, _ = matches([copy], digits_template)
    folder = new_run(copy, trial)
    with pytest.raises(InputError, match="gone or damaged"):
        copy_checkpoint(match, trial, folder)
    assert not (folder.files.path / "trials").exists()


def dry_run(tmp_path, data, space, **flags):
    given = FLAGS | {"data": str(data), "out": str(tmp_path / "new"), "gpus_per_actor": 0}
    given |= {"preset": "quick"} | flags
    run_experiment(Request(given, space=parse_space(space, tmp_path / "space")), True, False)


def test_a_dry_run_says_what_is_left(earlier, digits_template, tmp_path, capsys):
    dry_run(tmp_path, digits_template, {"lambda": [0.5, 0.75]}, reuse=[str(earlier)])
    printed = capsys.readouterr().out
    # Three rounds of 17 images each for 2 AT users at 10F, and for 6 ST users at 6F.
    assert f"leaves {3 * 17 * 56 * 536_576 / 1e9:.2f}e9 MACs" in printed
    assert "Reuse:  1 trial(s)" in printed and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("space", "reuse", "message"),
    [
        ({}, "{0},{0}/trials", "trials is not a run folder"),
        ({}, "{0},", "--reuse is .* with commas between"),
        ({}, "ftp://{0}", "the run is 'ftp:"),
        ({"early_stopping": "asha"}, "{0}", "cannot go with ASHA"),
    ],
)
def test_bad_input(earlier, digits_template, tmp_path, space, reuse, message):
    with pytest.raises(InputError, match=message):
        dry_run(tmp_path, digits_template, space | {"lambda": [0, 1]}, reuse=reuse.format(earlier))
