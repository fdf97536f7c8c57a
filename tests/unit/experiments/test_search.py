"""Random axes, Optuna, ASHA and the trackers."""

import json
import math
from statistics import fmean, median

import numpy as np
import pytest
from folders import Dictated, scalars, space_of
from hypothesis import given
from hypothesis import strategies as st

from fedrbn_ray.backends.ray.early_stopping import EarlyStopping
from fedrbn_ray.config.distributions import Distribution
from fedrbn_ray.config.request import Request
from fedrbn_ray.datasets.loading import list_data
from fedrbn_ray.experiments.search import Search, check_search
from fedrbn_ray.experiments.sweep import Sweep
from fedrbn_ray.federated.reports import RoundReport
from fedrbn_ray.runs.tensorboard import TensorBoard
from fedrbn_ray.utils.errors import InputError


@pytest.fixture
def ask(tmp_path):
    def ask(space, seeds=1, **flags):
        check_search(request := Request(flags, None, space_of(tmp_path / "space", space), seeds))
        return request

    return ask


@given(st.floats(1e-9, 1e6), st.floats(1.0001, 1e6), st.sampled_from(["uniform", "log_uniform"]))
def test_draws_stay_between_the_ends_and_rounding_keeps_them_apart(low, ratio, kind):
    rng, axis = np.random.default_rng(0), Distribution(kind, (low, low * ratio))
    draws = [axis.draw(rng) for _ in range(20)]
    assert low <= min(draws) <= max(draws) <= low * ratio and len(set(draws)) > 12


def test_each_kind_of_axis(ask):
    space = """samples: 400
lambda: {uniform: [0, 50%]}
temperature: {log-uniform: [1e-4, 1]}
local_epochs: {integer: [1, 3]}
lr_schedule: {choice: [constant, cosine]}"""
    points = Search(ask(space)).points
    assert fmean(s.lambda_ for s in points) == pytest.approx(0.25, abs=0.03)
    assert median(math.log10(s.temperature) for s in points) == pytest.approx(-2, abs=0.3)
    assert len({(s.local_epochs, s.lr_schedule) for s in points}) == 6


def test_draws_are_shared_by_grids_and_seeds_and_a_flag_pins_them(ask):
    space = "samples: 3\ngrids:\n- {lr: {uniform: [1, 2]}, at_ratio: [0.2, 1]}\n- method: fatbn"
    rates = [s.lr for s in Search(ask(space, seeds=2)).points]
    assert rates[:6] == rates[6:12] and rates[:6:2] == rates[1:6:2] and rates[12:] == [0.1, 0.1]
    assert len(set(rates)) == 4
    assert Search(ask(f"search_seed: 1\n{space}")).points[0].lr not in rates
    assert [s.lr for s in Search(ask(space, lr=5)).points] == [5] * 3


def test_a_setting_may_be_that_of_a_method_that_is_not_drawn(ask, digits):
    space = "samples: 1\nmethod: {choice: [trades, fatbn]}\nmethod.beta: 3\nsearch_seed: "
    requests = [ask(f"{space}{seed}") for seed in range(6)]
    campaigns = (Sweep(each, Search(each), list_data(str(digits)), {}) for each in requests)
    assert {each.trials[0].name for each in campaigns} == {"trades_seed=0", "fatbn_seed=0"}


def searched(request, stored=None, waves=99):
    search = Search(request, stored and json.loads(json.dumps(stored.record())))
    for _ in range(waves):
        search.advance(lambda points: -abs(math.log10(points[0].temperature) + 3))
    return search


def test_optuna_follows_the_validation_scores_and_a_resume_changes_no_draw(ask):
    space = "samples: 40\ntemperature: {log_uniform: [1e-4, 1e4]}\nsearch: "
    optuna, random = (searched(ask(space + kind)) for kind in ("optuna", "random"))
    near = [sum(s.temperature < 0.01 for s in each.points[20:]) for each in (optuna, random)]
    assert near[0] >= 12 and near[1] <= 9
    broken = searched(ask(space + "optuna"), waves=3)
    assert len(broken.points) == 16
    assert searched(ask(space + "optuna"), broken).points == optuna.points
    with pytest.raises(InputError, match="its axes or its search have changed"):
        searched(ask(space + "random"), broken)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("lambda: {uniform: [0, 2]}", "lambda is 2.0, but must be less"),
        ("lambda: {uniform: [1, 0]}", "lower end"),
        ("lambda: {uniform: 1}", "two numbers"),
        ("lambda: {unifrom: [0, 1]}", "did you mean 'uniform'"),
        ("lr: {log_uniform: [0, 1]}", "above 0"),
        ("rounds: {uniform: [1, 9]}", "whole number"),
        ("image_size: {integer: [8, 9]}", "the same in every trial"),
        ("samples: 5", "needs a random axis"),
        ("samples: 99999\nlr: {uniform: [1, 2]}", "99,999 trials"),
        ("search: optuna\nat_ratio: {uniform: [0, 1]}", "only find the easiest at_ratio"),
        ("early_stopping: asha\neval_every: 0", "judge by validation"),
        ("early_stopping: asha\nseed: [0, 1]", "unlucky seeds"),
    ],
)
def test_a_bad_search_is_refused(ask, space, message):
    with pytest.raises(InputError, match=message):
        ask(space)


def asha_of(tmp_path, space, earlier=None):
    run = Dictated(tmp_path / "run", space, rounds=20, warmup_rounds=11, eval_every=1)
    asha = EarlyStopping([trial.settings for trial in run.trials])
    names = [trial.name for trial in run.trials]
    asha.add(run.trials, {names[0]: earlier} if earlier else {})
    return asha, names


def stops_at(asha, name, score):
    return next((round_ for round_ in range(1, 21) if asha.stops(name, round_, score)), None)


def test_asha_judges_no_trial_in_the_warm_up_not_even_one_that_has_none(tmp_path):
    asha, names = asha_of(tmp_path, "lambda: [1, 0.5, 0]")
    assert [stops_at(asha, *each) for each in zip(names, (50, 60, 10), strict=True)] == [
        None,
        None,
        12,
    ]


def test_asha_sets_no_trial_against_another_method_or_task(tmp_path):
    asha, names = asha_of(
        tmp_path, "method: [fedrbn, fatbn]\nat_ratio: [1, 0.2]\nepsilon: [0, 0.1]"
    )
    assert [stops_at(asha, name, -place) for place, name in enumerate(names)] == [None] * 8


def test_asha_remembers_the_scores_from_before_a_resume(tmp_path):
    earlier = [{"round": k, "val_ra": 40, "val_sa": 60} for k in range(1, 21)]
    asha, names = asha_of(tmp_path, "lambda: [1, 0.5]", earlier)
    assert stops_at(asha, names[1], 49) == 12


def test_tensorboard_shows_a_repeated_round_once(tmp_path):
    run = Dictated(tmp_path / "run", "lr: 1")
    for loss, rounds in enumerate([(1, 2, 3, 2), (2, 3)]):
        board = TensorBoard(run.folder.files)
        for round_ in rounds:
            board.on_round(run.trials[0], RoundReport(round_, 1, {"clean": loss}, None))
    assert scalars(run.path / "tensorboard/fedrbn_seed=0", "clean_loss") == ({1: 0, 2: 1, 3: 1}, 3)
