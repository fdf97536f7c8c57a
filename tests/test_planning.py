"""From settings to trials, and from a machine to actors."""

import pytest

from fedrbn_ray._data.loading import load_dataset
from fedrbn_ray._errors import InputError
from fedrbn_ray._federation.balance import balance, longest
from fedrbn_ray._federation.trials import make_trials
from fedrbn_ray._runtime.sizing import Node, Plan, make_plan
from fedrbn_ray._settings.resolve import resolve
from fedrbn_ray._settings.schema import Launch
from fedrbn_ray._settings.spaces import load_space


@pytest.fixture(scope="module")
def trials_of():
    dataset = load_dataset("builtin", 28)
    return lambda space, **flags: make_trials(resolve(flags, space=load_space(space))[1], dataset)


@pytest.fixture(scope="module")
def sweep(trials_of):
    return trials_of("lambda")


def test_a_flag_pins_an_axis(trials_of):
    trials = trials_of("lambda", **{"lambda": "0.3"})
    assert [(t.name, t.effective["lambda"]) for t in trials] == [
        ("fedrbn_seed=0", 0.3),
        ("fatbn_seed=0", None),
    ]


def test_settings_that_a_method_does_not_read_make_no_new_trial(trials_of, tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text("method: [fedrbn, fatavg]\nweights: [cosine, uniform]\ntemperature: [1, 0.1]")
    assert [trial.name for trial in trials_of(str(space))] == [
        "fedrbn_temperature=1_weights=cosine_seed=0",
        "fedrbn_temperature=0.1_weights=cosine_seed=0",
        "fedrbn_weights=uniform_seed=0",
        "fatavg_seed=0",
    ]


def test_work_is_balanced_by_cost():
    costs = [6, 6, 20, 6, 3, 20, 6, 6, 3]
    assert sorted(index for group in balance(costs, 3) for index in group) == list(range(9))
    assert (longest(costs, 2), longest(costs, 3), longest(costs, 20)) == (38, 26, 20)


@pytest.mark.parametrize("cpus", [1, 2, 4, 8, 12, 16, 24])
@pytest.mark.parametrize("trials", [1, 6])
def test_every_core_gets_an_actor(sweep, cpus, trials):
    plan = make_plan(Launch(), [Node(cpus, 0)], sweep[:trials])
    assert (plan.cpus_per_actor, plan.gpus_per_actor, plan.threads) == (1, 0, 1)
    assert plan.actors * plan.concurrent_trials == cpus


@pytest.mark.parametrize(
    ("nodes", "launch", "plan"),
    [
        ([Node(16, 2)], {}, Plan(8, 1, 0.25, 1)),
        ([Node(2, 2)], {}, Plan(2, 1, 1, 1)),
        ([Node(4, 0), Node(8, 1)], {}, Plan(4, 1, 0.25, 1)),
        ([Node(4, 1)], {"gpus_per_actor": 0}, Plan(4, 1, 0, 1)),
        ([Node(2, 0)], {"cpus_per_actor": 0.4}, Plan(5, 0.4, 0, 1)),
        ([Node(100, 0)], {}, Plan(25, 1, 0, 1)),
    ],
)
def test_one_trial_on_other_machines(sweep, nodes, launch, plan):
    assert make_plan(Launch(**launch), nodes, sweep[:1]) == plan


def test_an_actor_has_one_thread_below_two_cpus():
    assert [Plan(1, cpus, 0, 1).threads for cpus in (0.25, 1.9, 2, 3.5)] == [1, 1, 2, 3]


@pytest.mark.parametrize(
    ("nodes", "launch"),
    [
        ([Node(2, 0)], {"actors": 3}),
        ([Node(2, 0)], {"gpus_per_actor": 0.25}),
        ([Node(3, 0), Node(3, 0)], {"cpus_per_actor": 4}),
        ([Node(32, 4), Node(32, 4)], {"actors": 10, "gpus_per_actor": 0.6}),
    ],
)
def test_a_request_that_would_wait_for_ever_is_refused(sweep, nodes, launch):
    with pytest.raises(InputError, match="do not fit"):
        make_plan(Launch(**launch), nodes, sweep)
