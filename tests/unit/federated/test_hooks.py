"""What each hook is shown, and what becomes of its answer."""

import numpy as np
import pytest
import torch
from support import OneEach, flat, run_rounds, same, toy_data, toy_federation
from torch.testing import assert_close

from fedrbn_ray.api import FedRBN, Method
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.cost import round_cost
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.federated.model_checks import forward_macs
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.registry import method_class
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import DivergedError, InputError


@pytest.fixture
def using():
    def using(kind, **values):
        plugins.give("test:Method", kind)
        return toy_federation(method="test:Method", **{"image_size": 8} | values)

    yield using
    plugins.forget("test:Method")


def run_whole(training):
    while not training.finished:
        training.step()
    return final_test(training, ["adv"])


def test_a_users_hooks_come_in_order_and_indices_name_the_images(using):
    calls, (dataset, users) = [], toy_data()

    class Spy(Method):
        def start_user_round(self, user_round):
            calls.append("start")
            in_order = torch.cat([step.indices for step in user_round.batches()])
            assert in_order.tolist() == list(range(user_round.user.images))

        def before_step(self, step):
            rows = users[step.user.id].train[step.indices.numpy()]
            assert_close(step.x, torch.tensor(dataset.images[rows]))
            assert step.f.parameters["fc2.weight"].grad is not None and step.steps == 6
            calls.append(step.indices.tolist())

        def end_user_round(self, user_round):
            calls.append("end")

        def select_users(self, server):
            return [server.users[1]]

    assert run_rounds(using(Spy, local_epochs=2), 1).trained == {1}
    assert (calls[0], len(calls), calls[-1]) == ("start", 8, "end")
    first, second = ([k for batch in epoch for k in batch] for epoch in (calls[1:4], calls[4:7]))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_extras_travel_both_ways_and_the_server_keeps_its_state(using):
    class Echo(Method):
        def broadcast_extras(self, server):
            return {"all": server.kept.get("sum", torch.tensor(1))}

        def user_extras(self, server, user):
            return {"own": torch.tensor(user.id)}

        def end_user_round(self, user_round):
            return {"back": user_round.extras["all"] * user_round.extras["own"]}

        def aggregate(self, server, updates):
            assert [user.id for user in updates.users] == [0, 1, 2, 3]
            assert updates.weights == pytest.approx([8 / 36, 12 / 36, 6 / 36, 10 / 36])
            server.kept["sum"] = sum(each["back"] for each in updates.extras)
            server.log(sum=server.kept["sum"])
            return updates.mean

    federation = using(Echo)
    state, report = federation.run_round(run_rounds(federation, 1))
    assert state.server_kept == {"sum": 36} and report.metrics()["server.sum"] == 36
    assert same(flat(state), flat(run_rounds(toy_federation(method="fatavg"), 2)))


@pytest.mark.parametrize("needs", [False, True])
def test_models_travel_only_if_the_method_asks(using, needs):
    class Spy(Client):
        def train(self, broadcast, tasks):
            (update,) = super().train(broadcast, tasks)
            assert {bool(each.model) for each in update.users.values()} == {needs}
            return [update]

    class First(Method):
        needs_models = needs

        def aggregate(self, server, updates):
            return updates.models[0]

    if not needs:
        with pytest.raises(InputError, match="must have needs_models = True"):
            run_rounds(using(First, clients=Spy), 1)
        return
    dataset, users = toy_data()
    alone = run_rounds(toy_federation((dataset, users[:1]), method="fatavg"), 1)
    assert_close(run_rounds(using(First, clients=Spy), 1).shared, alone.shared, rtol=0, atol=1e-11)


def test_a_hook_that_writes_in_place_leaves_earlier_states_alone(using):
    class Careless(Method):
        def server_update(self, server, aggregated):
            server.kept.setdefault("count", torch.zeros(())).add_(1)
            for name in server.parameter_names:
                server.shared[name].zero_()
            return aggregated

    federation = using(Careless)
    first = run_rounds(federation, 1)
    federation.run_round(first)
    assert first.server_kept["count"] == 1 and first.shared["fc2.weight"].any()


def test_an_own_propagation_replaces_fedrbns(using):
    class FromTheLast(FedRBN):
        def propagate(self, server, sources, targets):
            last = sources[max(sources)]
            return {k: {n: t for n, t in last.items() if ".adv_" in n} for k in targets}

    state = run_rounds(federation := using(FromTheLast), 2)
    assert np.array_equal(state.local[1]["bn2.adv_var"], state.local[2]["bn2.adv_var"])
    assert federation.alpha(state) is None


@pytest.mark.parametrize(
    ("hook", "answer", "message"),
    [
        ("select_users", lambda s: [], "one or more of server.users"),
        ("select_users", lambda s: [0, 1], r"but returned \[0, 1\]"),
        ("select_users", lambda s: s.users[:1] * 2, "each of them once"),
        ("broadcast_extras", lambda s: {"a": 1}, "'a' is not one"),
        ("end_user_round", lambda r: torch.ones(1), "must be a dict of tensors, not Tensor"),
        ("aggregate", lambda s, u: None, "is a `return` missing"),
        ("aggregate", lambda s, u: {}, "must return every shared tensor, but lacks conv1.weight"),
        ("aggregate", lambda s, u: u.mean | {"x": torch.ones(1)}, "none of the shared tensors"),
        ("server_update", lambda s, a: a | {"fc2.bias": torch.ones(1)}, r"shape \(1,\), not"),
        ("server_update", lambda s, a: a | {"fc2.bias": a["fc2.bias"] / 0}, "is not finite"),
        ("server_update", lambda s, a: a | {"fc2.bias": None}, "use torch.tensor"),
        ("propagate", lambda *_: {1: {"bn1.adv_var": -torch.ones(4)}}, "adv_var negative"),
        ("propagate", lambda *_: {9: {}}, "from users' ids"),
        ("propagate", lambda s, *_: {1: s.shared}, "none of the local tensors"),
        ("bn_similarity", lambda *_: torch.ones(2), "a row for each target"),
    ],
)
def test_a_wrong_answer_is_named(using, hook, answer, message):
    with pytest.raises((InputError, DivergedError), match=message):
        run_rounds(using(type("Wrong", (FedRBN,), {hook: staticmethod(answer)})), 1)


@pytest.mark.parametrize(("declared", "first"), [((), 2), (("warmup_rounds",), 4)])
def test_calibrate_heeds_the_warm_up_only_if_the_method_reads_it(using, declared, first):
    rounds = set()

    class Spy(Method):
        reads = declared

        def start_user_round(self, user_round):
            rounds.update([user_round.round] * user_round.calibrate)

    run_rounds(using(Spy, warmup_rounds=3), 4)
    assert min(rounds) == first


def planned(method, **values):
    settings = toy_federation(method=method, image_size=8, **values).spec.settings
    spec = TrialSpec(settings, toy_federation().spec.architecture)
    passes = [spec.method._passes(at, True) for at in (False, True)]
    return round_cost(settings, toy_data()[1], passes, forward_macs(spec.network(), 8))[:2]


@pytest.mark.parametrize("name", ["fatavg", "fedrbn", "fedrob", "fatprox"])
@pytest.mark.parametrize("per_round", ["all", 3])
def test_counting_a_built_in_methods_passes_gives_its_formula(using, name, per_round):
    values = {"rounds": 4, "users_per_round": per_round}
    final = run_whole(using(type("Same", (method_class(name),), {}), **values))
    assert final.counted_macs == planned(name, **values)


def test_work_that_varies_is_charged_by_its_mean_after_the_warm_up(using):
    class EveryThird(Method):
        reads = ("warmup_rounds",)

        def st_loss(self, step):
            if step.round % 3 == 1:  # Of rounds 2 to 5, which follow the warm-up, round 4 alone.
                step.f(step.x, "clean", "eval")
                step.add_macs(100 * len(step.y))
            return super().st_loss(step)

    final = run_whole(federation := using(EveryThird, rounds=5))
    forward, st_images = forward_macs(federation.spec.network(), 8), 12 + 10
    assert final.counted_macs[0] == planned("fatavg")[0] + st_images * (forward + 100) // 4


def test_a_method_that_chooses_users_is_charged_for_those(using):
    class OnlyOne(Method):
        def select_users(self, server):
            return [server.users[1]]

    final = run_whole(federation := using(OnlyOne, rounds=2))
    assert final.counted_macs[0] == 12 * 3 * forward_macs(federation.spec.network(), 8)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda user: user.f.parameters["conv1.weight"].requires_grad_(False),
        lambda user: user.f.parameters["fc2.bias"].register_hook(lambda gradient: gradient / 2),
        lambda user: user.received["conv1.weight"].zero_(),
    ],
)
def test_nothing_that_a_hook_does_reaches_the_next_user(using, meddle):
    class Meddles(Method):
        def start_user_round(self, user_round):
            if user_round.user.at:
                meddle(user_round)

    states = (run_rounds(using(Meddles, clients=kind), 2) for kind in (Client, OneEach))
    assert same(*map(flat, states))


def test_an_estimated_cost_is_noted(using):
    assert "only an estimate" in run_whole(using(type("Same", (FedRBN,), {}), rounds=1)).notes[-1]
