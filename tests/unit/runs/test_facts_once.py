"""A trial's folder holds the facts. Nothing done to the tables or the report can change them."""

import json
import shutil
from itertools import count
from unittest import mock

import pandas as pd
import pytest
from folders import interrupted_after, printed, without_figures
from pandas.testing import assert_frame_equal
from processes import table

from fedrbn_ray import api
from fedrbn_ray.experiments.reports import ReportKeeper
from fedrbn_ray.report import _run as report
from fedrbn_ray.runs import checkpoints

TINY = {"backend": "local", "users_per_domain": 2, "image_size": 8, "attack_steps": 1}
TINY |= {"rounds": 2, "warmup_rounds": 1, "eval_every": 0, "max_train": 16, "batch_size": 8}
TINY |= {"at_ratio": 0.5}
ATTACK = {"check_samples": 0, "backend": "local"}
SPACE = {"method": ["fedrbn", "fatbn"]}
TABLES = ["results.csv", "users.csv", "rounds.csv", "evaluations.csv", "evaluations/users.csv"]
MINE = """
from fedrbn_ray.api import Method

class Mine(Method):
    def st_loss(self, step):
        return {} * super().st_loss(step)
"""


@pytest.fixture(autouse=True)
def no_figures():
    with without_figures():
        yield


@pytest.fixture(scope="module")
def template(digits_template, tmp_path_factory):
    out = tmp_path_factory.mktemp("facts") / "run"
    with without_figures():
        api.evaluate(api.sweep(SPACE, digits_template, out=out, **TINY), "fgsm", **ATTACK)
    return out


@pytest.fixture
def out(template, tmp_path):
    return shutil.copytree(template, tmp_path / "run")


@pytest.fixture
def resume(digits_template, out):
    def call(space=SPACE, **flags):
        return api.sweep(space, digits_template, out=out, resume=True, **TINY | flags)

    return call


def tables(out):
    return {name: (out / name).read_bytes() for name in TABLES}


def interrupt_at(round_, trial=""):
    def on_round(row):
        if row["round"] == round_ and row["trial"].startswith(trial):
            raise KeyboardInterrupt

    return on_round


def test_a_rerun_never_inherits_the_old_models_attacks(digits_template, tmp_path):
    (file := tmp_path / "mine.py").write_text(MINE.format(1))
    how = TINY | {"method": f"{file}:Mine", "out": (out := tmp_path / "mine")}
    assert len(api.evaluate(api.train(digits_template, **how), "fgsm", **ATTACK)) == 1
    (out / "results.csv").unlink()
    file.write_text(MINE.format(0.25))
    again = api.train(digits_template, resume=True, rerun=f"{file}:Mine", **how)
    assert again.evaluations.empty and not (out / "evaluations.csv").exists()
    assert api.evaluate(again, "pgd", **ATTACK)["attack"].tolist() == ["pgd"]


def test_rows_cut_off_a_table_change_nothing_and_come_back(out, resume):
    before, users, shown = tables(out), api.load_run(out).users, printed(out, kind="comparisons")
    (out / "users.csv").write_bytes(b"".join(before["users.csv"].splitlines(True)[:-3]))
    assert printed(out, kind="comparisons") == shown
    assert_frame_equal(api.load_run(out).users, users)
    resume(on_round=pytest.fail)
    assert tables(out) == before


def test_every_table_is_rebuilt_from_the_trials_folders(out, resume):
    before, attacks = tables(out), table(out, "evaluations")
    for name in TABLES:
        (out / name).unlink()
    run = api.load_run(out)
    assert (len(run.results), len(run.users), len(run.rounds)) == (2, 8, 4)
    assert run.evaluations["ra"].tolist() == attacks["ra"].tolist()
    resume(on_round=pytest.fail)
    assert tables(out) == before and not [*out.glob("before-resume-*")]


def test_a_result_stands_until_its_extension_has_finished(out, resume, tmp_path):
    before, shown = tables(out), api.load_results(out)
    with pytest.raises(KeyboardInterrupt):
        resume(rounds=2000, on_round=interrupt_at(5))
    assert_frame_equal(api.load_results(out), shown)
    assert [name for name, content in tables(out).items() if content != before[name]] == [
        "rounds.csv"
    ]
    assert api.export(out, 0, trial="fedrbn_seed=0", out=tmp_path / "user.pt").exists()
    assert "Unfinished: fedrbn_seed=0, fatbn_seed=0" in printed(out)

    assert_frame_equal(resume(on_round=pytest.fail).results, shown)  # It may be called off.
    with pytest.raises(ValueError, match="rounds was 5 and is now 3"):
        resume(rounds=3)
    with pytest.raises(KeyboardInterrupt):
        resume(rounds=6, on_round=interrupt_at(3, "fatbn"))
    assert table(out, "results")["rounds"].tolist() == [6, 2]
    assert table(out, "evaluations")["trial"].tolist() == ["fatbn_seed=0"]


def test_an_extension_that_is_called_off_leaves_the_trial_as_it_was(digits_template, tmp_path):
    def run(*test_bns, **flags):
        how = TINY | {"eval_every": 2, "rounds": 3, "out": tmp_path / "run", "resume": True}
        return api.sweep({"test_bn": ["adv", *test_bns]}, digits_template, **how | flags)

    before, seen = run().rounds, []
    with pytest.raises(KeyboardInterrupt), mock.patch.object(checkpoints, "WORK_PER_SAVE", 0):
        run(rounds=9, on_round=interrupt_at(7))
    assert_frame_equal(run().rounds, before)
    assert run("clean", on_round=pytest.fail).results["rounds"].tolist() == [3, 3]
    assert len(run("clean", rounds=8, on_round=lambda row: seen.append(row["round"])).rounds) == 8
    assert seen == [7, 8]


@pytest.mark.parametrize("differs", ["lr", "data"])
def test_another_runs_trial_does_not_pass_for_this_ones(digits, out, resume, differs):
    if differs == "data":
        (digits / "USPS/partitions/train_part1.pkl").unlink()
    flags = TINY | ({"lr": 0.5} if differs == "lr" else {})
    api.sweep(SPACE, digits, out=(other := out.with_name("other")), **flags)
    shutil.copytree(other / "trials/fatbn_seed=0", out / "trials/fatbn_seed=0", dirs_exist_ok=True)
    for call in (resume, lambda: api.load_results(out)):
        with pytest.raises(ValueError, match="fatbn_seed=0 holds another run's trial"):
            call()


def test_lost_rounds_come_back_from_the_checkpoint(out, resume):
    before = tables(out)
    (out / "trials/fatbn_seed=0/rounds.jsonl").unlink()
    resume()
    assert tables(out) == before


def test_a_damaged_attack_stops_a_resume_before_it_writes(out, resume):
    before = tables(out)
    next(out.glob("trials/fatbn_seed=0/attacks/*")).write_text("{")
    with pytest.raises(ValueError, match=r"attacks/fgsm-\w+\.json is damaged"):
        resume()
    assert tables(out) == before


def test_a_failed_extension_names_its_cause_and_keeps_the_result(digits_template, tmp_path):
    (file := tmp_path / "mine.py").write_text(MINE.format("{1: 1, 2: 1}[step.round]"))
    how = TINY | {"method": f"{file}:Mine", "out": tmp_path / "mine"}
    before = api.train(digits_template, **how)
    with pytest.raises(RuntimeError, match=r"Mine_seed=0: .*KeyError"):
        api.train(digits_template, resume=True, **how | {"rounds": 3})
    assert_frame_equal(api.load_results(before), before.results)


def test_a_resume_makes_the_report_again_as_it_was_asked_for(out, resume):
    report([str(out), "--name", "fedrbn", "Ours", "--compare", "fatbn", "Ours"])
    compared = pd.read_csv(out / "report/comparisons.csv").iloc[:, :2]
    resume(seeds=2)
    summary = pd.read_csv(out / "report/summary.csv")
    assert "Ours" in summary.iloc[0].tolist() and set(summary["seeds"]) == {2}
    assert pd.read_csv(out / "report/comparisons.csv").iloc[0, :2].equals(compared.iloc[0])


def test_a_new_attack_reaches_the_report(out):
    report([str(out), "--name", "fedrbn", "Ours"])
    api.evaluate(out, "cw", **ATTACK)
    table = (out / "report/evaluations.md").read_text()
    assert "CW" in table and "Ours" in table


def test_no_report_outlives_the_results_that_it_shows(out, resume):
    (out / "report/mine.tex").write_text("precious")
    with pytest.raises(KeyboardInterrupt):
        resume(rounds=3, on_round=interrupt_at(3, "fatbn"))
    assert {path.name for path in out.glob("report*/*")} == {"mine.tex", "options.json"}
    assert not (out / "report.html").exists()


def test_a_single_trials_report_follows_it_with_the_runs_beside_it(digits_template, out, capsys):
    how = TINY | {"method": "fatavg", "out": (one := out.with_name("one"))}
    api.train(digits_template, **how)
    report([str(one), str(out)])
    api.train(digits_template, resume=True, **how | {"rounds": 3})
    assert sorted(pd.read_csv(one / "report/summary.csv")["rounds"]) == [2, 2, 3]

    shutil.rmtree(out)
    api.train(digits_template, resume=True, **how | {"rounds": 4})
    assert "the report cannot be made as before" in capsys.readouterr().out
    assert not (one / "report/summary.csv").exists()


def test_a_new_test_bn_keeps_the_attacks_on_the_same_weights(out, resume):
    before = table(out, "evaluations")
    grown = resume(SPACE | {"test_bn": ["adv", "clean"]}, on_round=pytest.fail)
    assert len(grown.results) == 3
    assert_frame_equal(table(out, "evaluations"), before)


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_damaged_weights_are_refused_and_a_resume_restores_them(out, resume, damage):
    before, file = tables(out), out / "trials/fedrbn_seed=0/model.safetensors"
    file.write_bytes(damage(weights := file.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        api.load_run(out).model(0, trial="fedrbn_seed=0")
    resume(on_round=pytest.fail)
    assert file.read_bytes() == weights and tables(out) == before


def without_a_user(content):
    result = json.loads(content)
    return json.dumps(result | {"users": result["users"][:-1]}).encode()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("result.json", lambda content: content[:-9]),
        ("result.json", without_a_user),
        ("result.json", lambda content: content.replace(b"fedrbn_seed=0", b"fatbn_seed=0")),
        ("outcomes.npz", lambda content: content[:-9]),
    ],
)
def test_a_damaged_result_is_named_and_a_resume_tests_again(out, resume, name, damage):
    before, file = tables(out), out / "trials/fedrbn_seed=0" / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        _ = api.load_run(out).evaluations
    resume(on_round=pytest.fail)
    assert tables(out) == before


@pytest.mark.slow
def test_ctrl_c_before_any_write_leaves_a_true_run_that_goes_on(template, out, resume):
    def weights():
        return [path.read_bytes() for path in sorted(out.glob("trials/*/model.safetensors"))]

    resume(**(change := {"rounds": 3, "rerun": "fedrbn"}))
    expected = weights(), table(out, "results").to_csv(), table(out, "users").to_csv()
    for changes in count():
        shutil.rmtree(out)
        shutil.copytree(template, out, ignore=shutil.ignore_patterns("report*"))
        with interrupted_after(changes) as interrupted, mock.patch.object(ReportKeeper, "rebuild"):
            resume(**change)
        if not interrupted:
            break
        run = api.load_run(out)
        assert len(run.results) >= 1 and set(run.evaluations["trial"]) <= set(run.results["trial"])
        for trial in run.results["trial"]:
            run.model(0, trial=trial)
        with mock.patch.object(ReportKeeper, "rebuild"):
            resume(rounds=3)
        assert (weights(), table(out, "results").to_csv(), table(out, "users").to_csv()) == expected
    assert changes > 15
