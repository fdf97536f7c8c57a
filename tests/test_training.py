"""Which round is tested, and what the result says about itself."""

import pytest
from support import toy_data, toy_server

from fedrbn_ray._federation.client import Client
from fedrbn_ray._federation.training import Training
from fedrbn_ray._records import Score


def train(server):
    training, reports = Training(server), []
    while not training.finished:
        reports.append(training.step())
    return training, reports, training.test()


def scripted(asked):
    """Round 2 has the best validation RA, 4 the best mean, and 5 the best SA and test scores."""
    val = {2: Score(60, 40), 4: Score(50, 70), 5: Score(20, 90)}

    class Scripted(Client):
        def evaluate(self, broadcast, tasks):
            round_, split = broadcast.round, tasks[0].split
            asked.append((round_, split))
            return {
                task.user.id: val[round_] if split == "val" else Score(round_, task.user.id**2)
                for task in tasks
            }

    return Scripted


def test_the_best_validated_round_is_tested_once():
    asked = []
    training, reports, final = train(toy_server(clients=scripted(asked), rounds=5, eval_every=2))
    assert asked == [(2, "val"), (4, "val"), (5, "val"), (4, "test")]
    assert [report.round for report in reports if report.val] == [2, 4, 5]
    assert (training.chosen.round, training.last.round, final.round) == (4, 5, 4)
    assert (final.val, final.test) == ((50, 70), (4, (0 + 1 + 4 + 9) / 4))
    assert [user.role for user in final.users] == ["AT", "ST", "AT", "ST"]
    assert final.notes == []


def test_without_validation_the_last_round_is_tested():
    asked = []
    *_, final = train(toy_server(clients=scripted(asked), rounds=3, eval_every=0))
    assert (asked, final.val) == ([(3, "test")], None)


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
    *_, final = train(toy_server(toy_data(at=at), **{"rounds": 2, "eval_every": 0} | values))
    assert len(final.notes) == 1 and note in final.notes[0]
