"""Malicious users: who they are, what each attack sends, and whose scores count."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from support import OneEach, flat, make_settings, run_rounds, same, toy_data, toy_federation

from fedrbn_ray import api
from fedrbn_ray.backends.sizing import Node, size_trials
from fedrbn_ray.config.catalogue import METHODS, POISONINGS
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.experiments.planning import Planner
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.poisoning.backdoor import Backdoor
from fedrbn_ray.utils.errors import InputError

ATTACKS = [name for name in POISONINGS if name != "none"]
BRIEF = {"backend": "local", "rounds": 2, "attack_steps": 1, "image_size": 8, "eval_every": 1}
BRIEF |= {"at_ratio": 0.4, "malicious_ratio": 0.2}
DOMAINS = [
    Domain(name, range(k, k + 900), range(k + 900, k + 1000)) for name, k in [("a", 0), ("b", 1000)]
]


def own(thing):
    return f"{__file__}:{thing.__name__}"


def federation(poisoning="none", liars=(0,), sizes=(8, 12, 6, 10), at=(0, 2), **values):
    dataset, users = toy_data(sizes, at)
    users = [replace(user, malicious=user.id in liars) for user in users]
    values |= {"poisoning": poisoning, "malicious_ratio": 0.25, "image_size": 8}
    return toy_federation((dataset, users), **values)


def sent(poisoning, **values):
    """Each user's change to the shared parameters in one round, and the mean's."""
    trainer = federation(poisoning, aggregator=own(spy), **values)
    return run_rounds(trainer, 1).server_kept["changes"]


def spy(server, updates):
    rows = [
        torch.cat([(model[n] - server.shared[n]).ravel() for n in server.parameter_names])
        for model in [*updates.models, updates.mean]
    ]
    server.kept["changes"] = torch.stack(rows)
    return updates.mean


def marked(**values):
    users = make_users(DOMAINS, make_settings(users_per_domain=10, at_ratio=0.4, **values))
    return {user.id: user.at for user in users if user.malicious}


@pytest.mark.parametrize(("role", "at", "st"), [("any", 2, 3), ("at", 2, 0), ("st", 0, 3)])
def test_the_seed_says_who_is_malicious_and_never_how_many(role, at, st):
    chosen = [marked(malicious_ratio=0.25, malicious_role=role, seed=seed) for seed in range(6)]
    assert all(sorted(each.values()) == [False] * st + [True] * at for each in chosen)
    assert len({tuple(each) for each in chosen}) > 3
    assert chosen[0].keys() < marked(malicious_ratio=0.5, malicious_role=role).keys()


def test_any_share_marks_somebody():
    assert len(marked(malicious_ratio=0.001)) == 1 and not marked()


def test_what_each_attack_on_updates_sends():
    true, weights = sent("none"), np.array([8, 12, 6, 10]) / 36
    honest = true[1:4]
    for name, values, expected in [
        ("sign-flip", {}, -true[0]),
        ("sign-flip", {"poisoning_scale": 3}, -3 * true[0]),
        ("ipm", {}, -2 * honest.mean(0)),
        ("alie", {}, honest.mean(0) + 1.5 * honest.std(0, ddof=1)),
        ("model-replacement", {}, sent("backdoor")[0] / weights[0]),
    ]:
        changes = sent(name, **values)
        assert_allclose(changes[:4], [expected, *honest], atol=1e-12)
        assert_allclose(changes[4], weights @ changes[:4], atol=1e-12)


@pytest.mark.parametrize("method", ["fedrbn", "calfat"])  # The second reads the classes' counts.
def test_label_flipping_is_training_on_flipped_labels(method):
    dataset, users = toy_data()
    dataset.labels[users[0].train] = 2 - dataset.labels[users[0].train]
    flipped = run_rounds(toy_federation((dataset, users), method=method), 2)
    assert same(flat(run_rounds(federation("label-flip", method=method), 2)), flat(flipped))


@pytest.mark.parametrize("method", METHODS)
def test_every_attack_goes_with_every_method(method):
    def honest_model(attack):
        state = run_rounds(federation(attack, method=method, attack_steps=1), 1)
        return state.shared | state.local[1]

    clean, spec = honest_model("none"), federation(method=method).spec
    private = spec.method.local_bn and not spec.method.propagates  # Nobody hears its statistics.
    for attack in ATTACKS:
        assert same(honest_model(attack), clean) == (private and attack.startswith("bn-")), attack


@pytest.mark.parametrize("attack", ["backdoor", "alie", "bn-adaptive"])
@pytest.mark.parametrize("aggregator", ["mean", "geometric-median"])
def test_the_clients_do_not_change_a_poisoned_result(attack, aggregator):
    one, many = (
        flat(run_rounds(federation(attack, aggregator=aggregator, clients=kind), 2))
        for kind in (Client, OneEach)
    )
    assert same(one, many)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("method", ["fedrbn", "fatavg-dbn"])
def test_a_round_may_lack_honest_or_malicious_users(attack, method):
    trainer = federation(attack, (0, 1), method=method, users_per_round=1, rounds=4, eval_every=0)
    while not trainer.finished:
        trainer.step()
    assert trainer.last.destroyed == (attack == "non-finite")


def test_a_liar_trains_on_with_the_true_statistics():
    clean, lied = (run_rounds(federation(each, lambda_=0), 3) for each in ("none", "bn-statistics"))
    assert same(clean.shared, lied.shared)
    true, told = clean.local[0], lied.local[0]
    assert_allclose(told["bn1.adv_mean"], true["bn1.adv_mean"] + 2 * true["bn1.adv_var"] ** 0.5)


def test_a_mimic_draws_its_victims_weight():
    crude, mimic = (run_rounds(federation(n), 2).alpha[0, 0] for n in ("bn-statistics", "bn-mimic"))
    assert mimic > max(crude, 0.5)


class Negative(api.Poisoning):
    def statistics(self, coalition, user):
        return {name: -value for name, value in coalition.statistics(user).items()}


@pytest.mark.parametrize("attack", ["bn-statistics", "bn-mimic", "bn-adaptive", own(Negative)])
def test_no_lie_moves_the_robust_propagation_far(attack):
    values = {"sizes": [8] * 6, "at": range(5), "propagation": "robust", "poisoning_scale": 50}
    clean = run_rounds(federation(**values | {"poisoning_scale": "auto"}), 1).local[5]
    lied = run_rounds(federation(attack, **values), 1).local[5]
    for layer in ("bn1", "bn2", "bn3"):
        deviation = lied[f"{layer}.clean_var"] ** 0.5
        assert (
            np.abs((lied[f"{layer}.adv_mean"] - clean[f"{layer}.adv_mean"]) / deviation).max() < 0.5
        )
        assert_allclose(lied[f"{layer}.adv_var"], clean[f"{layer}.adv_var"], rtol=1.5)


@pytest.mark.parametrize("method", ["fedrbn", "fatavg"])
def test_a_negative_variance_destroys_the_model_and_fails_nothing(method):
    assert run_rounds(federation(own(Negative), method=method), 1).destroyed
    defence = {"aggregator": "median", "propagation": "robust"}
    assert not run_rounds(federation(own(Negative), method=method, **defence), 1).destroyed


def test_an_attack_waits_for_its_round_and_no_earlier_one_is_tested():
    late = federation("non-finite", poisoning_start=3, rounds=3, eval_every=1)
    assert same(flat(run_rounds(late, 2)), flat(run_rounds(federation(), 2)))
    assert [late.step().val.sa > 0 for _ in range(3)] == [True, True, False]
    report = final_test(late, ["adv"])
    assert (report.round, report.tests["adv"].test) == (3, (0, 0))


def test_honest_users_alone_are_scored(digits, tmp_path):
    run = api.train(digits, poisoning="backdoor", backdoor_target=3, out=tmp_path / "r", **BRIEF)
    (result,), users = run.results.to_dict("records"), run.users
    honest = users[~users.malicious]
    assert (len(honest), result["malicious_users"]) == (8, 2)
    for name in ("ra", "sa", "worst_ra", "asr"):
        assert result[name] == pytest.approx(honest[name].mean())

    def percent(user, split, triggered):
        images, labels = run.data(user, split)
        images = Backdoor().trigger(images[labels != 3]) if triggered else images
        right = run.model(user)(images).argmax(1) == (3 if triggered else labels)
        return 100 * float(right.double().mean())

    assert list(honest.asr) == pytest.approx([percent(k, "test", True) for k in honest.user])
    chosen = run.rounds.set_index("round").loc[result["tested_round"]]
    for name, triggered in {"val_sa": False, "val_asr": True}.items():
        values = [percent(k, "val", triggered) for k in honest.user]
        assert chosen[name] == pytest.approx(np.nanmean(values))
    (again,) = api.evaluate(run, backend="local", check_samples=0).to_dict("records")
    assert (again["ra"], again["sa"]) == pytest.approx((result["ra"], result["sa"]))
    assert again["images"] == honest.test_images.sum()


def entropy(model, images, labels):
    return torch.distributions.Categorical(logits=model(images)).entropy().mean()  # Refuses NaN.


def test_a_destroyed_model_is_a_result(digits, tmp_path):
    values = BRIEF | {"poisoning": "model-replacement", "poisoning_scale": 1e45, "rounds": 1}
    values |= {"unseen_ratio": 0.2, "ema": 0.5, "metric": own(entropy)}
    api.train(digits, out=tmp_path / "r", **values)
    run = api.train(digits, out=tmp_path / "r", resume=True, **values | {"rounds": 2})
    (result,) = run.results.to_dict("records")
    assert [result[name] for name in ("ra", "sa", "worst_ra", "unseen_sa")] == [0] * 4
    assert np.isnan([result["asr"], result["entropy"]]).all()
    assert "diverged under poisoning in round 1" in result["notes"]
    assert list(api.evaluate(run, backend="local").ra) == [0]
    with pytest.raises(ValueError, match="poisoning destroyed the model"):
        api.export(run, 0)


def test_a_round_of_malicious_users_alone_does_not_beat_a_robust_rule():
    trainer = federation("non-finite", (0, 1, 2), aggregator="median", users_per_round=1)
    assert not run_rounds(trainer, 6).destroyed


@pytest.mark.parametrize("values", [{"method": "fatbn"}, {"propagation": "robust"}])
def test_a_statistic_that_is_not_finite_reaches_no_unseen_user(digits, tmp_path, values):
    values = BRIEF | values | {"poisoning": own(Negative), "unseen_ratio": 0.2}
    run = api.train(digits, out=tmp_path / "r", **values)
    assert "destroyed" not in str(run.results.notes[0])
    assert run.model(9)(run.data(9)[0]).isfinite().all()


@pytest.mark.parametrize(("role", "idle"), [("st", True), ("at", False)])
def test_an_attack_that_had_no_effect_says_so(digits, tmp_path, role, idle):
    values = BRIEF | {"poisoning": "bn-statistics", "malicious_role": role, "rounds": 1}
    (notes,) = api.train(digits, out=tmp_path / "r", **values).results.notes
    assert ("no malicious user had changed" in notes) == idle


class Blended(Backdoor):
    def __init__(self):
        self.pattern = torch.rand(3)


def test_what_an_attack_draws_when_it_is_made_is_always_the_same():
    spec = federation(own(Blended)).spec
    first, _ = spec.poisoning.pattern, torch.manual_seed(1)
    assert first.equal(spec.poisoning.pattern)


@pytest.mark.parametrize(
    "values",
    [
        {"poisoning": "bn-adaptive", "propagation": "robust", "users_per_round": 7},
        {"poisoning": "alie", "aggregator": "clipped-mean", "update_noise": 0.01},
    ],
)
def test_a_resume_gives_the_same(digits, tmp_path, values):
    values = BRIEF | values | {"warmup_rounds": 1}
    whole = api.train(digits, out=tmp_path / "a", **values | {"rounds": 3})
    api.train(digits, out=tmp_path / "b", **values)
    resumed = api.train(digits, out=tmp_path / "b", resume=True, **values | {"rounds": 3})
    pd.testing.assert_frame_equal(whole.users, resumed.users)
    first, second = (load_file(tmp_path / name / "last.safetensors") for name in "ab")
    assert same(first, second)


class OnlyTrigger(api.Poisoning):
    trigger = Backdoor.trigger


class Misspelt(Backdoor):
    def update(self, coalition):
        return -coalition.updates


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"poisoning": "alie", "malicious_ratio": 0}, "no effect unless malicious_ratio"),
        ({"poisoning": "label-flip", "poisoning_scale": 2}, "poisoning_scale has no effect"),
        ({"poisoning": "alie", "poisoning_start": 3}, "after the last of the 2 rounds"),
        ({"poisoning": "backdoor", "backdoor_target": 10}, "the last class is 9"),
        ({"poisoning": own(Misspelt)}, "did you mean 'updates'"),
        ({"poisoning": own(OnlyTrigger)}, "has none of the hooks"),
        ({"poisoning": own(own)}, "no subclass of fedrbn_ray.api.Poisoning"),
        ({"malicious_ratio": 1}, "none of the 10 user.s. honest"),
        ({"malicious_role": "at", "at_ratio": 0}, "there is no AT user"),
        ({"aggregator": "krum", "malicious_ratio": 0.4}, "krum needs 11 users"),
        ({"aggregator": "trimmed-mean", "users_per_round": 2}, "needs 3 users"),
        ({"update_noise": 1}, "no effect unless aggregator is clipped-mean"),
    ],
)
def test_what_cannot_work_is_refused_before_training(digits, tmp_path, values, message):
    with pytest.raises(ValueError, match=message):
        api.train(digits, out=tmp_path / "r", **BRIEF | values)
    assert not (tmp_path / "r").exists()


class ShortUpdate(api.Poisoning):
    def updates(self, coalition):
        return coalition.updates[:, :3]


class NoLabels(api.Poisoning):
    def batch(self, images, labels):
        return images


class NextLabel(api.Poisoning):
    def batch(self, images, labels):
        return images, labels + 1


class Bytes(api.Poisoning):
    def batch(self, images, labels):
        return 255 * images, labels


class LoneSpread(api.Poisoning):
    def updates(self, coalition):
        return coalition.updates * 0 / 0


class ReadsRounds(api.Poisoning):  # A resume may add rounds.
    def updates(self, coalition):
        return coalition.updates * (coalition.round == self.settings.rounds)


class WrongName(api.Poisoning):
    def statistics(self, coalition, user):
        return {"bn1.weight": torch.ones(4)}


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (ShortUpdate, r"not \(1, 3\)"),
        (NoLabels, "images and labels"),
        (WrongName, "bn1.weight"),
        (NextLabel, "labels from 0 to 2"),
        (Bytes, "pixels from 0 to 1"),
        (LoneSpread, "gave NaN"),
        (ReadsRounds, "to read rounds"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(attack, message):
    with pytest.raises(InputError, match=message):
        run_rounds(federation(own(attack)), 1)


def test_the_users_models_must_fit_in_memory():
    def at_once(gigabytes, **values):
        points = [make_settings(users_per_domain=100, seed=seed, **values) for seed in (0, 1)]
        trials = Planner(DOMAINS, "0123456789").plan(points)
        trials = [replace(t, footprint=t.footprint._replace(weight_bytes=10**7)) for t in trials]
        return size_trials(Launch(), [Node(2, 0, gigabytes * 10**9)], trials).concurrent_trials

    assert [at_once(5), at_once(8, aggregator="krum"), at_once(15, aggregator="krum")] == [2, 1, 2]
    with pytest.raises(InputError, match=r"takes 7\.5 GB in a round, and the memory is 5\.0 GB"):
        at_once(5, aggregator="krum")
