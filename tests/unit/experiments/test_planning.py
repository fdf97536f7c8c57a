"""From settings to trials, and from a machine to actors."""

import pytest
from support import flat, load_dataset, make_trials, run_rounds, scores_of

from fedrbn_ray.backends.sizing import Needs, Node, Sizing, chunks, longest, resized, size_trials
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.spaces import builtin_spaces, load_space
from fedrbn_ray.datasets.loading import list_data
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.experiments.planning import without_too_large
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.models.quirks import Footprint
from fedrbn_ray.utils.errors import InputError


@pytest.fixture(scope="module")
def trials_of():
    domains = list_data("builtin").domains

    def trials_of(space, first=5, **flags):
        return make_trials(resolve(flags, space=load_space(space))[1], domains[:first], 10)

    return trials_of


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


@pytest.mark.parametrize(
    ("space", "points", "trials"),
    [
        ("benchmark", 24, 22),  # With all users AT, λ is ignored.
        ("ablation", 20, 7),
        ("at_ratio", 50, 45),  # With no AT user, so are the AT domains.
        ("temperature", 5, 5),
        ("joint", 36, 36),
        ("at_domain", 25, 25),
    ],
)
def test_what_must_give_the_same_result_is_trained_once(trials_of, space, points, trials):
    made = trials_of(space)
    assert (sum(len(trial.points) for trial in made), len(made)) == (points, trials)
    assert len({trial.name for trial in made}) == trials


def test_with_all_users_at_lambda_and_temperature_are_idle(trials_of):
    (trial,) = trials_of("joint", at_ratio=1, at_domains="all")
    assert len(trial.points) == 12
    assert (trial.effective["lambda"], trial.effective["temperature"]) == (None, None)


def test_the_ablations_test_time_bns_come_from_one_model(trials_of):
    three = ["clean", "adv-uniform", "adv"]
    found = [trial.test_bns for trial in trials_of("ablation")]
    assert found == [["clean", "adv"], *[three] * 4, ["adv"], ["adv"]]
    assert {trial.settings.test_bn for trial in trials_of("ablation")} == {"adv"}


@pytest.mark.slow
def test_merged_points_would_have_given_the_same_bits_alone(digits, tmp_path):
    (tmp_path / "space.yaml").write_text(
        "lambda: [0, 0.5]\nweights: [cosine, uniform]\ntest_bn: adv-uniform\ngrids:\n"
        "- {at_ratio: [0, 1], at_domains: [1, all]}\n- {at_ratio: [0.3, 0.6], at_domains: 1}\n"
        "- {at_ratio: 0.5, clip_norm: [10, 0.01]}"
    )
    flags = {"image_size": 8, "users_per_domain": 2, "warmup_rounds": 0, "attack_steps": 1}
    points = resolve(flags, space=load_space(str(tmp_path / "space.yaml")))[1]
    dataset = load_dataset(digits, 8)

    def outcome(settings, bn):
        users = make_users(dataset.domains, settings)
        server = Trainer(TrialSpec.of(settings, 10), users, Client(dataset))
        state = run_rounds(server, 2)
        return [a.tobytes() for a in flat(state).values()], scores_of(server, state, "test", bn)

    trials = make_trials(points, dataset.domains, 10)
    assert len(trials) < len(points) / 2
    for settings in points:
        (point,) = make_trials([settings], dataset.domains, 10)[0].points
        (trial,) = [trial for trial in trials if point in trial.points]
        assert outcome(settings, settings.test_bn) == outcome(trial.settings, point.test_bn)


def test_shares_that_round_to_the_same_users_are_one_trial(trials_of, tmp_path):
    (tmp_path / "space.yaml").write_text("at_ratio: [0.5, 0.6, 0.7]")
    trials = trials_of(str(tmp_path / "space.yaml"))
    assert [(trial.at_users, len(trial.points)) for trial in trials] == [(15, 2), (20, 1)]


@pytest.mark.parametrize("space", builtin_spaces())
@pytest.mark.parametrize("first", [1, 2])
def test_every_space_fits_data_with_few_domains(trials_of, space, first):
    if (space, first) == ("unseen", 1):
        with pytest.raises(InputError, match="leaves no domain to train on"):
            trials_of(space, first)
    else:
        assert {t.users + t.unseen_users for t in trials_of(space, first)} == {5 * first}


def test_fedrob_is_left_out_for_large_images_unless_it_is_all_that_is_asked():
    flags, space = {"preset": "domainnet"}, load_space("benchmark")
    points, (left_out,) = without_too_large(resolve(flags, space=space)[1])
    assert left_out.method == "fedrob" and len({point.method for point in points}) == 5
    points, _ = without_too_large(resolve(flags | {"method": "fedrob"}, space=space)[1])
    with pytest.raises(InputError, match="GB matrix for each AT user"):
        make_trials(points, (), 10)


def test_a_tiny_gpu_share_does_not_put_an_actor_for_every_core_on_one_device(sweep):
    plan = size_trials(Launch(gpus_per_actor=0.01), [Node(128, 4)], sweep)
    assert 8 < plan.actors * plan.concurrent_trials <= 16


def test_work_is_balanced_by_cost():
    costs = [6, 6, 20, 6, 3, 20, 6, 6, 3]
    assert (longest(costs, 2), longest(costs, 3), longest(costs, 20)) == (38, 26, 20)


@pytest.mark.parametrize("speeds", [[1], [1, 1], [1, 0.7], [1, 1, 1, 1, 0.6]])
def test_few_portions_let_unequal_actors_finish_together(speeds):
    costs = [20, 6, 6, 6, 6] * 100
    assigned = chunks(costs, len(speeds))
    assert sorted(index for chunk in assigned for index in chunk) == list(range(500))
    assert len(assigned) <= 12 * len(speeds)
    clocks = [0] * len(speeds)
    for chunk in assigned:
        free = clocks.index(min(clocks))
        clocks[free] += sum(costs[index] for index in chunk) / speeds[free]
    assert max(clocks) < 1.01 * sum(costs) / sum(speeds)


@pytest.mark.parametrize("cpus", [1, 2, 4, 8, 12, 16, 24])
@pytest.mark.parametrize("trials", [1, 6])
def test_every_core_gets_an_actor(sweep, cpus, trials):
    plan = size_trials(Launch(), [Node(cpus, 0)], sweep[:trials])
    assert (plan.cpus_per_actor, plan.gpus_per_actor, plan.threads) == (1, 0, 1)
    assert plan.actors * plan.concurrent_trials == cpus


@pytest.mark.parametrize(
    ("nodes", "launch", "plan"),
    [
        ([Node(16, 2)], {}, Sizing(8, 1, 0.25, 1)),
        ([Node(2, 2)], {}, Sizing(2, 1, 1, 1)),
        ([Node(4, 0), Node(8, 1)], {}, Sizing(4, 1, 0.25, 1)),
        ([Node(32, 4)], {"actors": 4}, Sizing(4, 1, 1, 1)),
        ([Node(32, 2), Node(32, 2)], {"actors": 7}, Sizing(7, 1, 0.5, 1)),
        ([Node(32, 4)], {"actors": 4, "gpus_per_actor": 0.25}, Sizing(4, 1, 0.25, 1)),
        ([Node(4, 1)], {"gpus_per_actor": 0}, Sizing(4, 1, 0, 1)),
        ([Node(2, 0)], {"cpus_per_actor": 0.4}, Sizing(5, 0.4, 0, 1)),
        ([Node(100, 0)], {}, Sizing(25, 1, 0, 1)),
    ],
)
def test_one_trial_on_other_machines(sweep, nodes, launch, plan):
    assert size_trials(Launch(**launch), nodes, sweep[:1]) == plan


def test_a_large_model_gets_no_more_actors_than_memory_holds(trials_of):
    trials, node = trials_of("lambda", model="alexnet", image_size=64), Node(16, 0, 16 * 2**30)
    plan = size_trials(Launch(), [node], trials)
    assert plan.actors * plan.concurrent_trials == 3
    assert size_trials(Launch(actors=8), [node], trials) == Sizing(8, 1, 0, 1)


def test_a_gpu_gets_no_more_actors_than_its_memory_holds(trials_of):
    trials = trials_of("lambda", model="cifar-resnet18", image_size=64)[:1]

    def on(*gigabytes, **launch):
        nodes = [Node(16, 2, gpu_memory=each * 2**30) for each in gigabytes]
        plan = size_trials(Launch(**launch), nodes, trials)
        return plan.actors, plan.gpus_per_actor

    assert [on(80), on(12), on(6), on(1), on(80, 6)] == [
        (8, 0.25),
        (4, 0.5),
        (2, 1),
        (2, 1),
        (4, 1),
    ]
    assert (on(6, actors=3), on(6, actors=8)) == ((3, 0.5), (8, 0.25))
    assert on(12, gpus_per_actor=0.1) == (2, 0.1)  # Ray would put them all on one device.


def test_an_actor_has_one_thread_below_two_cpus():
    assert [Sizing(1, cpus, 0, 1).threads for cpus in (0.25, 1.9, 2, 3.5)] == [1, 1, 2, 3]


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
        size_trials(Launch(**launch), nodes, sweep)


@pytest.mark.parametrize(
    ("launch", "cpus", "trials", "expected"),
    [
        ({}, 0, 3, (1, 2, 15)),  # Trials at once, the actors of each, and those to ask for.
        ({}, 4, 3, (2, 2, 11)),
        ({}, 13, 3, (3, 4, 2)),
        ({}, 99, 3, (3, 5, 0)),
        ({}, 4, 1, (1, 4, 1)),
        ({"max_actors": 7}, 4, 3, (2, 2, 3)),
        ({"max_actors": 7}, 99, 3, (3, 2, 0)),
        ({"actors": 8}, 3, 2, (1, 3, 13)),
        ({"actors": 8}, 99, 2, (2, 8, 0)),
    ],
)
def test_new_room_goes_to_waiting_trials_and_then_to_running_ones(launch, cpus, trials, expected):
    needs, nodes = Needs(Footprint(), 1, actors=5), [Node(0, 0), Node(cpus, 0)]
    sizing = Sizing(2, 1, 0, 1)
    now, missing = resized(Launch(**{"max_actors": 99} | launch), sizing, needs, nodes, trials)
    assert (now.concurrent_trials, now.actors, missing) == expected
    if "max_actors" not in launch:  # The same room is used, and none is asked for.
        assert resized(Launch(**launch), sizing, needs, nodes, trials) == (now, 0)


def test_no_node_is_asked_for_that_could_not_be_used():
    """Ray would pack all such shares on one device, whose memory is full."""
    launch, node = Launch(gpus_per_actor=0.01, max_actors=99), Node(64, 1, gpu_memory=2**33)
    assert resized(launch, Sizing(1, 1, 0.01, 1), Needs(Footprint(), 1, 50), [node], 9)[1] == 0


def test_a_cluster_gives_what_fits_of_the_actors_and_any_machine_keeps_to_the_cap(sweep):
    assert size_trials(Launch(actors=3, address="auto"), [Node(2, 0)], sweep).actors == 2
    plan = size_trials(Launch(max_actors=3), [Node(64, 0)], sweep)
    assert plan.actors * plan.concurrent_trials == 3
