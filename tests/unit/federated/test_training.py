"""Which round is tested, and what the result says about itself."""

from dataclasses import replace

import numpy as np
import pytest
from support import run_rounds, same, toy_data, toy_federation

from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.federated.reports import Outcome, Score


def train(training):
    reports = []
    while not training.finished:
        reports.append(training.step())
    return training, reports, final_test(training, ["adv"])


def outcome(score):
    images = np.arange(100)
    return Outcome(images, images < score.sa, images < score.ra, None, images < 0, images % 2)


def scripted(asked):
    """Round 2 has the best validation RA, 4 the best mean, and 5 the best SA and test scores."""
    val = {2: Score(60, 40), 4: Score(50, 70), 5: Score(20, 90)}

    class Scripted(Client):
        def map(self, broadcast, tasks):
            round_, split = broadcast.round, tasks[0].split
            asked.append((round_, split))
            return {
                task.user: outcome(val[round_] if split == "val" else Score(round_, task.user**2))
                for task in tasks
            }.items()

    return Scripted


def test_the_best_validated_round_is_tested_once():
    asked = []
    training, reports, final = train(
        toy_federation(clients=scripted(asked), rounds=5, eval_every=2)
    )
    assert asked == [(2, "val"), (4, "val"), (5, "val"), (4, "test")]
    assert [report.round for report in reports if report.val] == [2, 4, 5]
    assert (training.chosen.round, training.last.round, final.round) == (4, 5, 4)
    tested = final.tests["adv"]
    assert (tested.val, tested.test) == ((50, 70), (4, (0 + 1 + 4 + 9) / 4))
    assert [user.role for user in tested.users] == ["AT", "ST", "AT", "ST"]
    assert final.notes == []


def test_without_validation_the_last_round_is_tested():
    asked = []
    *_, final = train(toy_federation(clients=scripted(asked), rounds=3, eval_every=0))
    assert (asked, final.tests["adv"].val) == ([(3, "test")], None)


@pytest.mark.parametrize(
    ("at", "values", "note"),
    [
        ((), {}, "nothing was transferred, lambda counted as 0 and evaluation used the clean BN"),
        ((), {"method": "fatavg-dbn"}, "so evaluation used the clean BN"),
        ((0,), {"warmup_rounds": 2}, "lambda had no effect"),
        ((0, 1, 2, 3), {"users_per_round": 1, "rounds": 1, "lambda_": 0}, "3 users had not"),
    ],
)
def test_a_result_says_when_it_is_not_what_it_seems(at, values, note):
    *_, final = train(toy_federation(toy_data(at=at), **{"rounds": 2, "eval_every": 0} | values))
    assert len(final.notes) == 1 and note in final.notes[0]


def test_one_model_is_tested_with_each_bn():
    seen = {}

    class Spy(Client):
        def map(self, broadcast, tasks):
            seen.setdefault(tasks[0].split, []).append((broadcast, tasks))
            return super().map(broadcast, tasks)

    training, _, final = train(toy_federation(clients=Spy, rounds=3, eval_every=3, test_bn="clean"))
    assert [tasks[0].bn for _, tasks in seen["val"]] == ["adv"]  # Whatever is tested later.
    seen.clear()
    final_test(training, ["clean", "adv-uniform", "adv"])
    assert [tasks[0].bn for _, tasks in seen["test"]] == ["clean", "adv", "adv"]
    assert [tasks[0].bn for _, tasks in seen["val"]] == ["clean", "adv"]
    assert all(same(broadcast.shared, training.chosen.shared) for broadcast, _ in seen["test"])

    _, uniform, cosine = ([t.local["bn1.adv_var"] for t in tasks] for _, tasks in seen["test"])
    sources = np.stack([cosine[0], cosine[2]])
    assert np.array_equal([uniform[0], uniform[2]], sources)
    assert np.allclose([uniform[1], uniform[3]], sources.mean(0), rtol=1e-12)
    assert (final.alpha.st_users, final.alpha.at_users) == ([1, 3], [0, 2])
    assert np.allclose([cosine[1], cosine[3]], np.array(final.alpha.weights) @ sources, rtol=1e-12)
    assert not np.allclose(cosine[3], uniform[3], rtol=1e-6)


def test_fedrobs_shift_stays_with_its_user_from_round_to_round():
    server = toy_federation(method="fedrob", image_size=8, rounds=2, eval_every=0)
    first = run_rounds(server, 1)
    assert [sorted(first.kept[user]) for user in range(4)] == [["delta", "offset"], []] * 2
    before = first.kept[0]["offset"].copy()
    second, forgetful = (server.run_round(s)[0] for s in (first, replace(first, kept={})))
    assert not same(second.shared, forgetful.shared)
    assert np.array_equal(first.kept[0]["offset"], before)
    assert not train(server)[0].chosen.kept


def test_fatprox_pulls_toward_the_weights_that_the_round_began_with():
    def moved(**values):
        server = toy_federation(toy_data(sizes=(40,), at=()), **values)
        start, end = (run_rounds(server, n).shared["conv1.weight"] for n in (1, 2))
        return np.linalg.norm(end - start)

    assert moved(method="fatprox", prox_mu=0) == moved(method="fatavg")
    assert moved(method="fatprox", prox_mu=5) < 0.7 * moved(method="fatavg")
