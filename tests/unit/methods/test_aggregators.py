"""The robust rules: against ByzFL and Flower, and on whole models."""

import byzfl
import numpy as np
import pytest
import torch
from flwr.server.strategy import aggregate as flower
from flwr.supercore.differential_privacy import clip_inputs_inplace
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import make_settings

from fedrbn_ray.methods.aggregators import RULES
from fedrbn_ray.methods.robust_aggregation import assumed_malicious, robust_aggregate
from fedrbn_ray.methods.views import ServerRound, Updates, UserInfo
from fedrbn_ray.poisoning.alie import ALIE
from fedrbn_ray.poisoning.base import Coalition
from fedrbn_ray.poisoning.ipm import IPM
from fedrbn_ray.utils.errors import DivergedError, InputError

BEFORE = np.linspace(-1, 1, 30)


def users_of(count, at=()):
    return [UserInfo(k, "d", k in at, 1, {}) for k in range(count)]


def aggregate(before, models, parameters, weights=None, at=(), **values):
    users, weights = users_of(len(models), at), np.ones(len(models)) if weights is None else weights
    server = ServerRound(1, users, [], parameters, {}, before, {}, {}, [])
    updates = Updates(users, list(weights / sum(weights)), {}, [], models)
    result = robust_aggregate(make_settings(**values), server, updates)
    return {name: tensor.numpy() for name, tensor in result.items()}


def split(vector):
    return {"w": vector[:24].reshape(4, 6), "b": vector[24:]}


def ours(rule, changes, f=None, weights=None, **values):
    """The rule's change to a model of two tensors, as one vector."""
    values |= {} if f is None else {"assumed_malicious": f}
    models = [split(BEFORE + row) for row in changes]
    after = aggregate(split(BEFORE), models, ["w", "b"], weights, aggregator=rule, **values)
    return np.concatenate([after["w"].ravel(), after["b"]]) - BEFORE


@st.composite
def federations(draw):
    f = draw(st.integers(0, 4))
    n, rng = draw(st.integers(2 * f + 4, 14)), np.random.default_rng(draw(st.integers(0, 999)))
    return rng.normal(size=(n, 30)) * rng.uniform(0.5, 3, (n, 1)) + rng.normal(size=30), f


@pytest.fixture(autouse=True, scope="module")
def several_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedrbn_ray.methods.aggregators._COLUMNS", 7)
        yield


def close(first, second):
    assert_allclose(first, second, atol=1e-9)


@given(federations())
def test_the_rules_agree_with_flower(federation):
    x, f = federation
    results = [([row], 1) for row in x]
    close(ours("median", x), flower.aggregate_median(results)[0])
    close(ours("trimmed-mean", x, f), flower.aggregate_trimmed_avg(results, (f + 0.1) / len(x))[0])
    close(ours("krum", x, f), flower.aggregate_krum(results, f, 0)[0])
    close(ours("multi-krum", x, f), flower.aggregate_krum(results, f, len(x) - f)[0])
    clipped, weights = x.copy(), np.arange(1, len(x) + 1)
    for row in clipped:
        clip_inputs_inplace([row], 9)
    expected = flower.aggregate([([row], w) for row, w in zip(clipped, weights, strict=True)])
    close(ours("clipped-mean", x, weights=weights, update_clip=9), expected[0])


@given(federations())
def test_the_rules_agree_with_byzfl(federation):
    x, f = federation
    close(ours("median", x), byzfl.Median()(x))
    close(ours("trimmed-mean", x, f), byzfl.TrMean(f)(x))
    assert_allclose(ours("geometric-median", x), byzfl.GeometricMedian(1e-9, 500)(x), atol=1e-6)
    bound = float(np.median(np.linalg.norm(x, axis=1)))
    close(ours("clipped-mean", x), byzfl.Clipping(bound)(x.copy()).mean(0))
    if len(x) > 2 * f + 2:  # ByzFL scores n − f − 1 neighbours, and Krum's paper n − f − 2.
        close(ours("krum", x, f), byzfl.Krum(f + 1)(x))


def test_krum_follows_its_paper_where_byzfl_differs():
    x = np.outer([0, 1, 2.1, 6, 9], np.ones(30))
    assert (ours("krum", x, 1)[0], byzfl.Krum(1)(x)[0]) == pytest.approx((1, 2.1))


@given(federations())
def test_alie_and_ipm_agree_with_byzfl(federation):
    x, _ = federation
    *honest, liar = users_of(len(x))
    models = {k: split(BEFORE + row) for k, row in enumerate(x)}
    coalition = Coalition(1, [liar], honest, 0.1, None, None, split(BEFORE), models)
    close(ALIE().updates(coalition), byzfl.ALittleIsEnough()(x[:-1]))
    close(IPM().updates(coalition), byzfl.InnerProductManipulation()(x[:-1]))


def test_a_weight_counts_like_copies_or_not_at_all():
    x, weights = np.random.default_rng(0).normal(size=(5, 30)), np.array([2, 1, 1, 2, 1])
    copies = x.repeat(weights, axis=0)
    close(ours("geometric-median", x, weights=weights), ours("geometric-median", copies))
    for rule in ("median", "trimmed-mean", "krum", "multi-krum"):
        close(ours(rule, x, weights=weights), ours(rule, x))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("lie", [1e6, 1e37, 1e300, np.inf, np.nan])
def test_no_lie_moves_a_rule_far(rule, lie):
    x = np.random.default_rng(0).normal(size=(9, 30))
    x[[1, 5], 3] = lie
    f = {"f": 2} if rule in ("trimmed-mean", "krum", "multi-krum") else {}
    assert np.abs(ours(rule, x, **f)).max() < 4


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_takes_users_who_agree_and_a_lone_survivor(rule):
    x = np.full((5, 30), 0.5)
    close(ours(rule, x), x[0])
    close(ours(rule, 0 * x), 0 * x[0])
    x[1:] = np.nan
    close(ours(rule, x), x[0])
    with pytest.raises(DivergedError, match="no user's update is finite"):
        ours(rule, x * np.nan)


@pytest.mark.parametrize("rule", RULES)
def test_shared_statistics_take_the_median_and_bn_a_that_of_the_at_users(rule):
    def model(w, clean, adv):
        values = {"w": w, "bn.clean_var": clean, "bn.adv_var": adv, "mask": -np.inf}
        return {name: np.array([value], np.float32) for name, value in values.items()}

    models = [model(1, 0.1 * k, 1) for k in range(1, 5)] + [model(1, 1e5, v) for v in (2, 3, 99)]
    noise = {"update_noise": 10} if rule == "clipped-mean" else {}
    after = aggregate(model(0, 1, 1), models, ["w"], at=(4, 5, 6), aggregator=rule, **noise)
    assert after.pop("mask") == -np.inf and (after.pop("w") == 1) != bool(noise)
    assert after == {"bn.clean_var": pytest.approx(0.4), "bn.adv_var": 3}


def test_the_noise_has_its_deviation():
    torch.manual_seed(0)
    zeros = {"w": np.zeros(700)}
    after = aggregate(zeros, [zeros] * 3, ["w"], aggregator="clipped-mean", update_noise=0.1)
    assert after["w"].std() == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    ("values", "drawn", "f"),
    [
        ({}, 20, 1),
        ({"malicious_ratio": 0.2}, 20, 4),
        ({"malicious_ratio": 0.2}, 11, 3),
        ({"malicious_ratio": 0.25, "malicious_role": "at"}, 20, 2),
        ({"malicious_ratio": 0.2, "assumed_malicious": 0}, 20, 0),
    ],
)
def test_f_is_the_expected_number_in_a_round(values, drawn, f):
    at = [True] * 8 + [False] * 12
    assert assumed_malicious(make_settings(aggregator="krum", **values), at, drawn) == f


@pytest.mark.parametrize(("rule", "least"), [("krum", 7), ("multi-krum", 7), ("trimmed-mean", 5)])
def test_too_few_users_are_refused(rule, least):
    settings = make_settings(aggregator=rule, assumed_malicious=2)
    assert assumed_malicious(settings, [True] * 9, least) == 2
    with pytest.raises(InputError, match=f"needs {least} users .* set assumed_malicious to 1"):
        assumed_malicious(settings, [True] * 9, least - 1)
