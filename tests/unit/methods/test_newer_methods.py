"""The methods beyond the paper's, against values worked out from their formulas."""

from math import log

import pytest
import torch
from support import flat, make_settings, make_step, run_rounds, same, toy_data, toy_federation

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.federated.client import Client
from fedrbn_ray.methods.registry import make_method
from fedrbn_ray.methods.views import UserInfo

# Two images, of the classes 0 and 2. An "image" here is its own logits.
CLEAN = torch.tensor([[0.7, 0.2, 0.1], [0.25, 0.25, 0.5]], dtype=torch.float64).log()
ADV = torch.tensor([[0.3, 0.6, 0.1], [0.1, 0.3, 0.6]], dtype=torch.float64).log()
KL = (
    0.7 * log(0.7 / 0.3) + 0.2 * log(0.2 / 0.6),
    0.25 * log(0.25 / 0.1) + 0.25 * log(0.25 / 0.3) + 0.5 * log(0.5 / 0.6),
)


class Identity:
    def __call__(self, x, bn, mode="train"):
        return x

    def fixed(self, bn):
        return None


def losses(name, adv=ADV, **own):
    """An AT user's, an ST user's, and what the attack maximises."""
    method = make_method(make_settings(method=name, **{f"method.{k}": v for k, v in own.items()}))
    objectives = []

    def attack(f, x, y, objective):
        objectives.append(objective(adv))
        return adv

    step = make_step(Identity(), CLEAN, torch.tensor([0, 2]), attack, True, counts=(6, 0, 2))
    return [float(each) for each in (method.at_loss(step), method.st_loss(step), *objectives)]


@pytest.mark.parametrize(("own", "beta"), [({}, 6), ({"beta": 1}, 1)])
def test_trades(own, beta):
    clean = -(log(0.7) + log(0.5)) / 2
    assert losses("trades", **own) == pytest.approx([clean + beta * sum(KL) / 2, clean, sum(KL)])


def test_mart():
    first = -log(0.3) - log(1 - 0.6) + 6 * KL[0] * (1 - 0.7)
    second = -log(0.6) - log(1 - 0.3) + 6 * KL[1] * (1 - 0.5)
    clean = -(log(0.7) + log(0.5)) / 2
    assert losses("mart") == pytest.approx([(first + second) / 2, clean, -log(0.3) - log(0.6)])


def test_mart_stays_finite_where_the_network_is_sure_and_wrong():
    sure = torch.tensor([[0.0, 500, 0]] * 2, dtype=torch.float64)
    assert losses("mart", sure, beta=0)[0] == pytest.approx(500 + 500 - log(2))


def test_calfat():
    # With δ = 0.25 the prior is (6, 0, 2)/8 + δ = (1, 1/4, 1/2), and p·prior is normalised.
    clean = [(0.7 / 0.8, 0.05 / 0.8, 0.05 / 0.8), (4 / 9, 1 / 9, 4 / 9)]
    adv = [(0.6, 0.3, 0.1), (4 / 19, 3 / 19, 12 / 19)]
    pairs = zip(sum(clean, ()), sum(adv, ()), strict=True)
    assert losses("calfat", delta=0.25) == pytest.approx(
        [
            -(log(adv[0][0]) + log(adv[1][2])) / 2,
            -(log(clean[0][0]) + log(clean[1][2])) / 2,
            sum(p * log(p / q) for p, q in pairs),
        ]
    )


@pytest.mark.parametrize(
    ("own", "weights"),
    [({}, [10, 20, 42, 40, 50]), ({"method.k": 2, "method.factor": 3}, [30, 20, 90, 40, 50])],
)
def test_sfat(own, weights):
    """User 1 is ST, and user 4 has not trained."""
    last = [{"adv": 2}, {"clean": 0.1}, {"adv": 1, "clean": 9}, {"adv": 3}, {}]
    users = [UserInfo(k, "d", k != 1, 10 * (k + 1), each) for k, each in enumerate(last)]
    assert make_method(make_settings(method="sfat", **own)).aggregation_weights(users) == weights


def test_sfat_ranks_by_the_last_round_in_which_a_user_trained():
    rounds, last = [], {}

    class Spy(Client):
        def train(self, broadcast, tasks):
            known = [task.user.id for task in tasks if task.user.id in last]
            rounds.append(best := min(known, key=last.get, default=None))
            sizes = [len(t.user.train) * (1.4 if t.user.id == best else 1) for t in tasks]
            assert [t.weight for t in tasks] == pytest.approx([s / sum(sizes) for s in sizes])
            (update,) = super().train(broadcast, tasks)
            users = update.users.items()
            last.update({k: own.losses["adv"] for k, own in users if "adv" in own.losses})
            return [update]

    run_rounds(toy_federation(method="sfat", clients=Spy, users_per_round=3), 8)
    assert rounds[0] is None and {0, 2} <= set(rounds)


def test_fatbn_fgsm_moves_the_first_half_by_one_step():
    class Linear(Identity):
        def __call__(self, x, bn, mode="train"):
            self.trained_on = x
            return x

        def fixed(self, bn):
            return lambda x: attacked.append(len(x)) or x

    attacked = []
    x, y = torch.full((5, 3), 0.5, dtype=torch.float64), torch.tensor([0, 2, 1, 0, 0])
    step = make_step(Linear(), x, y, PGD(0.1, 7, torch.Generator().manual_seed(0)), at=False)
    loss = make_method(make_settings(method="fatbn-fgsm")).st_loss(step)
    # The loss rises as the true class's logit falls, and as any other rises.
    start = 0.1 * torch.empty_like(x[:3]).uniform_(-1, 1, generator=torch.manual_seed(0))
    moved = (start + 0.125 * (1 - 2 * torch.eye(3)[y[:3]])).clamp(-0.1, 0.1)
    assert attacked == [3]
    expected = torch.cat([0.5 + moved, x[3:]])
    torch.testing.assert_close(step.f.trained_on, expected)
    assert float(loss) == pytest.approx(-expected.log_softmax(1)[range(5), y].mean().item())


@pytest.mark.parametrize(("at", "is_fatbn"), [(range(4), True), ((0, 2), False)])
def test_fatbn_fgsm_changes_only_the_st_users(at, is_fatbn):
    servers = (toy_federation(toy_data(at=at), method=name) for name in ("fatbn", "fatbn-fgsm"))
    assert same(*(flat(run_rounds(server, 2)) for server in servers)) == is_fatbn


def test_calfat_sees_its_own_users_classes(monkeypatch):
    seen = {}
    monkeypatch.setattr(
        "fedrbn_ray.methods.calfat.CalFAT._log_prior",
        lambda self, step: 0 * seen.setdefault(step.user.id, step.class_counts),
    )
    run_rounds(server := toy_federation(method="calfat"), 1)
    for user in server.users:
        labels = server._clients.batches.dataset.labels[user.train].tolist()
        assert seen[user.id].tolist() == [labels.count(label) for label in range(3)]
