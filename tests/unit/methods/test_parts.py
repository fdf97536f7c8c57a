"""Losses, attacks and budgets that combine with any method, or are refused."""

import numpy as np
import pytest
import torch
from support import (
    flat,
    make_settings,
    make_step,
    make_trials,
    run_rounds,
    same,
    scores_of,
    toy_data,
    toy_federation,
)
from torch.nn.functional import cross_entropy

from fedrbn_ray import api
from fedrbn_ray.config.attack import Attack, scoring_attack
from fedrbn_ray.config.evaluation import Evaluation
from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.spaces import parse_space
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.experiments.dry_step import DrySteps
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods import registry
from fedrbn_ray.methods.losses import kl
from fedrbn_ray.methods.registry import make_method
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.utils.errors import InputError

DOMAINS = [Domain("a", range(100), range(100, 150))]
EPSILON = 8 / 255


def plan(**values):
    return make_trials([make_settings(**values)], DOMAINS, 10)[0]


def weights(**values):
    return flat(run_rounds(toy_federation(**values), 2))


@pytest.mark.parametrize("loss", ["trades", "mart"])
def test_a_loss_as_a_part_has_the_bits_of_the_method_of_that_name(loss):
    part = weights(method="fatavg", at_loss=loss, at_beta=3)
    assert same(part, weights(method=loss, **{"method.beta": 3}))
    assert not same(part, weights(method="fatavg", at_loss=loss))


@pytest.mark.parametrize("loss", ["adversarial", "trades", "mart"])
def test_under_fedrbn_every_loss_keeps_both_statistics_of_an_at_user_moving(loss):
    state = run_rounds(toy_federation(at_loss=loss), 1).local[0]
    assert state["bn1.clean_mean"].any() and state["bn1.adv_mean"].any()
    assert not np.array_equal(state["bn1.clean_mean"], state["bn1.adv_mean"])


@pytest.mark.parametrize("method", ["fedrbn", "fatavg"])
@pytest.mark.parametrize("loss", ["mixed", "adversarial", "trades", "mart"])
def test_the_formula_of_a_losss_cost_is_what_is_counted(method, loss):
    spec = TrialSpec.of(make_settings(method=method, at_loss=loss, image_size=8), 3)
    assert DrySteps(spec, toy_data()[1]).passes[1] == spec.method._passes(True, True)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"method": "calfat", "at_loss": "adversarial"}, "calfat has a loss of its own"),
        ({"method": "fedrob", "at_loss": "mart"}, "fedrob has a loss of its own"),
        ({"method": "fedrob", "attack_budgets": "3"}, "does not train by our PGD"),
        ({"at_loss": "trades", "attack_start": "none"}, "gradient is 0 at the clean image"),
        ({"method": "calfat", "attack_start": "none"}, "the attack of calfat raises a KL"),
        ({"method": "trades", "at_beta": 1}, "take method.beta"),
        ({"at_beta": 1}, "no effect unless at_loss is trades or mart"),
        ({"server_lr": 1}, "no effect unless server_optimizer"),
        ({"server_optimizer": "momentum", "server_tau": 1}, "is adam or yogi"),
        ({"lr_milestones": "3"}, "no effect unless lr_schedule is step"),
        ({"lr_schedule": "step"}, "needs lr_milestones"),
        ({"lr_schedule": "step", "lr_milestones": "9,3"}, "rising order"),
        ({"optimizer": "nesterov"}, "needs a momentum"),
        ({"optimizer": "adam", "momentum": 0.9}, "set momentum to 0"),
        ({"attack_budgets": "3,1"}, "has 2 numbers, but there are 1 AT users"),
        ({"attack_budgets": "3;1"}, "whole numbers with commas between"),
        ({"attack_step_size": 2}, "did you mean 2/255"),
        ({"eval_epsilon": "nan"}, "finite"),
    ],
)
def test_what_would_be_ignored_or_makes_no_sense_is_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        plan(**values)


def test_a_subclass_takes_the_parts_that_its_parent_takes():
    parts = {"at_loss": "adversarial", "aggregation": "uniform", "attack_budgets": "3"}
    assert plan(method="own_code:SlackHead", **parts).macs == plan(method="sfat", **parts).macs


def test_a_skew_that_would_not_happen_is_refused():
    with pytest.raises(InputError, match="label_concentration has no effect unless label_skew"):
        resolve({"label_concentration": 0.1})


def test_numbers_in_a_space_that_may_be_one_value_or_an_axis_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"'5,9' for one, or \[\[5\], \[9\]\] for several"):
        parse_space({"lr_milestones": [5, 9]}, tmp_path)
    space = parse_space({"lr_schedule": "step", "lr_milestones": [[5], [5, 9], "7,9"]}, tmp_path)
    assert [each.lr_milestones for each in resolve({}, space=space)[1]] == ["5", "5,9", "7,9"]


def test_a_sweep_may_vary_a_setting_that_only_some_trials_read(tmp_path):
    space = parse_space({"at_loss": ["mixed", "trades"], "at_beta": [1, 6]}, tmp_path)
    assert len(make_trials(resolve({}, space=space)[1], DOMAINS, 10)) == 3


def test_a_presets_choices_give_way_to_another_method_or_optimiser():
    assert make_settings(preset="cifar10-sfat").own == {
        "method.rank": "current",
        "method.factor": 1.2,
    }
    assert make_settings(preset="cifar10-sfat", method="fatavg").own == {}
    assert make_settings(preset="cifar10-sfat", method="trades").at_loss == "mixed"
    assert make_settings(preset="cifar10-calfat", method="fatavg").at_loss == "adversarial"
    assert make_settings(preset="cifar10", optimizer="adam").momentum == 0


@pytest.mark.parametrize(
    ("values", "attack"),
    [
        ({}, Attack("pgd", EPSILON, 7, 1.25 * EPSILON / 7)),
        ({"eval_attack_steps": 20}, Attack("pgd", EPSILON, 20, 1.25 * EPSILON / 7)),
        ({"eval_attack_steps": 2, "eval_epsilon": 0.1}, Attack("pgd", 0.1, 2, 1.25 * 0.1 / 2)),
        ({"attack_step_size": "2/255", "eval_attack": "cw"}, Attack("cw", EPSILON, 7, 2 / 255)),
        (
            {"eval_step_size": 0.01, "attack_start": "none"},
            Attack("pgd", EPSILON, 7, 0.01, 1, "none"),
        ),
    ],
)
def test_evaluations_attack_is_trainings_unless_given_and_evaluate_repeats_it(values, attack):
    settings = make_settings(**values)
    assert scoring_attack(settings.model_dump()) == attack
    assert Evaluation(attack=attack.name).attacks(settings) == [attack]


def test_evaluations_attack_changes_the_scores_alone():
    federations = toy_federation(), toy_federation(eval_epsilon=0.9, eval_attack_steps=9)
    states = [run_rounds(each, 1) for each in federations]
    usual, harsh = (scores_of(each, states[0], "test") for each in federations)
    assert same(*map(flat, states)) and [s.sa for s in usual] == [s.sa for s in harsh]
    assert sum(s.ra for s in harsh) < sum(s.ra for s in usual)
    assert "less than epsilon" in plan(eval_step_size=0.001).notes[0]


@pytest.mark.parametrize("method", ["fatavg", "mart"])
def test_a_user_attacks_and_is_charged_by_their_own_budget(method):
    values = {"method": method, "users_per_domain": 4, "at_ratio": 1, "max_train": 40}
    settings = (trial := plan(attack_budgets="10,0,1", **values)).settings
    users = make_users(DOMAINS, settings)
    assert [user.attack_steps(settings) for user in users] == [10, 0, 1, 10]
    assert trial.at_users == 3 and trial.macs == 10 * 536_576 * (26 + 3 + 8 + 26)
    attack = TrialSpec.of(settings, 10).training_attack(torch.device("cpu"), users[2], 1)
    assert attack.steps == 1


def test_calfat_as_released_scales_the_logits_and_counts_an_absent_class_once():
    method = make_method(make_settings(method="calfat", **{"method.scale": 10, "method.absent": 1}))
    f, x, y = toy_federation().spec.network(), torch.rand(4, 3, 8, 8).double(), torch.arange(4) % 2
    step, shift = (
        make_step(f, x, y, None, False, counts=(30, 10, 0)),
        torch.tensor([30, 10, 1]).log(),
    )
    assert method.st_loss(step).item() == pytest.approx(
        cross_entropy(10 * f(x) + shift, y).item(), rel=1e-5
    )
    clean, other = f(x, "adv", "eval") + shift / 10, torch.rand(4, 3).double()
    expected = kl(clean, other + shift / 10).sum().item()
    assert method.attack_objective(step)(other).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("method", "later"), [("sfat", "rank"), ("calfat", "scale")])
def test_a_run_from_before_these_settings_is_resumed_and_attacked(method, later, digits, tmp_path):
    values = {"method": method, "max_train": 10, "max_test": 5, "eval_every": 0, "backend": "local"}
    known = registry._own_settings

    def older(kind):
        return {key: own for key, own in known(kind).items() if later not in key}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_own_settings", older)
        run = api.train(digits, out=tmp_path / "run", rounds=1, **values)
    assert f"method.{later}" not in run.results
    assert api.evaluate(run, backend="local", check_samples=0)["ra"].equals(run.results["ra"])
    api.train(digits, out=run, rounds=2, resume=True, **values)
    assert StoredRun(run).trials[f"{method}_seed=0"]["notices"] == ["continued from round 1"]
