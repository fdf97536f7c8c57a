"""Parts that go with any method: an aggregator, a metric, a test attack, an average and a norm."""

import numpy as np
import pytest
import torch
from folders import printed, without_figures
from support import ROOT, flat, run_rounds, same, scores_of, toy_data, toy_federation
from torch.testing import assert_close

from fedrbn_ray import api
from fedrbn_ray.attacks.norms import L2Ball, LinfBall
from fedrbn_ray.config.catalogue import METHODS
from fedrbn_ray.methods.registry import method_class
from fedrbn_ray.reporting.report import pictures_of
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.utils.errors import DivergedError

BRIEF = {"backend": "local", "rounds": 2, "attack_steps": 1, "users_per_domain": 2, "image_size": 8}
ATTACK = {"backend": "local", "check_samples": 0}
PARTS = f"{ROOT}/examples/parts.py"


def own(thing):
    return f"{__file__}:{thing.__name__}"


def test_every_built_in_method_is_in_the_api():
    assert {method_class(name) for name in METHODS} <= {getattr(api, n) for n in api.__all__}


def first_user(server, updates):
    return updates.models[0]


def plain_mean(server, updates):
    return updates.mean


@pytest.mark.parametrize("method", METHODS)
def test_an_aggregator_goes_with_any_method(method):
    usual, mean, other = (
        flat(run_rounds(toy_federation(method=method, image_size=8, aggregator=name), 2))
        for name in ("mean", own(plain_mean), own(first_user))
    )
    assert same(usual, mean) and not same(usual, other)


class Breaks(api.FedRBN):
    value: str = "nan"

    def start_user_round(self, user_round):
        for parameter in user_round.f.parameters.values() if user_round.user.id == 0 else ():
            parameter.data.fill_(float(self.value))


@pytest.mark.parametrize("value", ["1e7", "1e200", "inf", "nan"])
def test_a_broken_update_reaches_the_aggregator(value):
    values = {"method": own(Breaks), "method.value": value}
    federation = toy_federation(aggregator=f"{PARTS}:median", **values)
    state = run_rounds(federation, 3)
    assert all(np.abs(array).max() < 100 for array in flat(state).values())
    assert len(scores_of(federation, state, "test")) == 4
    with pytest.raises(DivergedError):
        run_rounds(toy_federation(**values), 1)


class Flips(api.FATBN):
    def start_user_round(self, user_round):
        user_round.epochs = 2

    def st_loss(self, step):
        step.x, step.y = 1 - step.x, (step.y + 1) % 3
        return super().st_loss(step)


def test_a_hook_changes_the_batch_and_the_epochs():
    dataset, users = data = toy_data(at=())
    ours = run_rounds(toy_federation(data, method=own(Flips)), 2)
    changed = type(dataset)(1 - dataset.images, (dataset.labels + 1) % 3, (), 3), users
    theirs = run_rounds(toy_federation(changed, method="fatbn", local_epochs=2), 2)
    assert_close(flat(ours), flat(theirs))


def test_the_average_is_tested_and_never_trained_on(digits, tmp_path):
    states = [flat(run_rounds(toy_federation(), rounds)) for rounds in (1, 2, 3)]
    state = run_rounds(toy_federation(ema=0.5), 3)
    assert same(flat(state), states[2])
    mean = {k: (states[0][k] + 2 * states[1][k] + 4 * states[2][k]) / 7 for k in states[0]}
    assert_close(flat(state.model()), mean)

    how = BRIEF | {"ema": 0.9, "eval_every": 1, "unseen_ratio": 0.3, "users_per_domain": 3}
    whole = api.train(digits, out=tmp_path / "whole", **how | {"rounds": 4})
    for rounds in (2, 4):
        api.train(digits, out=tmp_path / "broken", resume=True, **how | {"rounds": rounds})
    tested, last = (
        {(tmp_path / run / f"{name}.safetensors").read_bytes() for run in ("whole", "broken")}
        for name in ("model", "last")
    )
    assert len(tested) == len(last) == 1 and tested != last
    right = [
        (whole.model(k)(whole.data(k, "val")[0]).argmax(1) == whole.data(k, "val")[1])
        for k in range(4)
    ]
    assert 100 * np.mean([each.double().mean() for each in right]) == pytest.approx(
        whole.results["val_sa"].item()
    )


@pytest.mark.parametrize("method", ["fedrbn", "trades", "calfat", "fatbn-fgsm"])
def test_l2_is_the_norm_of_training_validation_and_the_test(method, digits, tmp_path, monkeypatch):
    radii, project = set(), L2Ball.project
    monkeypatch.setattr(L2Ball, "project", lambda b, x: radii.add(b._epsilon) or project(b, x))
    monkeypatch.setattr(LinfBall, "step", lambda *_: pytest.fail("an attack in L∞"))
    run = api.train(digits, method=method, norm="l2", epsilon=2, out=tmp_path, **BRIEF)
    assert radii == {2} and "The attack is L2 PGD-1 at ε=2." in " ".join(printed(tmp_path))
    (again,) = api.evaluate(run, **ATTACK).itertuples()
    assert (again.attack, again.ra) == ("pgd-l2", run.results["ra"].item())
    assert again.worst_ra == run.results["worst_ra"].item()
    monkeypatch.undo()
    assert api.evaluate(run, "fgsm", norm="linf", **ATTACK)["epsilon"].iloc[-1] == pytest.approx(
        8 / 255
    )


class Watches(api.FATBNCarry):
    def _loss(self, step, shown, half):
        step.log(length=(shown - step.x).flatten(1).norm(dim=1).max())
        return super()._loss(step, shown, half)


def test_a_kept_perturbation_stays_in_the_l2_ball():
    assert (
        0.4
        < run_rounds(toy_federation(method=own(Watches), norm="l2"), 3).losses[1]["length"]
        <= 0.5
    )


def error(model, images, labels):
    return (model(images).argmax(1) != labels).double().mean()


def test_a_metric_reaches_every_table_and_changes_nothing_else(digits, tmp_path):
    def sweep(name, **more):
        space, how = {"method": ["fedrbn", "fatavg"]}, BRIEF | {"eval_every": 1, "seeds": 2}
        with without_figures():
            return api.sweep(space, digits, out=tmp_path / name, resume=True, **how | more)

    sweep("with", metric=[error, f"{PARTS}:confidence"], rounds=1)
    run, plain = sweep("with", metric=[error, f"{PARTS}:confidence"]), sweep("without")
    assert run.results[["ra", "sa", "macs"]].equals(plain.results[["ra", "sa", "macs"]])
    for table, prefix in ((run.results, ""), (run.users, ""), (run.rounds, "val_")):
        assert_close(
            100 - 100 * table[f"{prefix}error"].to_numpy(), table[f"{prefix}sa"].to_numpy()
        )
    assert run.results["metric"][0] == "test_own_parts:error,parts.py:confidence"
    for kind in ("summary", "users", "domains"):
        assert "confidence" in "".join(printed(run, plain, kind=kind)[:5])
    lines = [line.split() for line in printed(run, kind="comparisons")]
    sa, errors = (
        next(line[line.index(n) + 1] for line in lines if n in line[2:]) for n in ("SA", "error")
    )
    assert float(sa) == pytest.approx(-100 * float(errors), abs=0.06)
    assert pictures_of(gather([run, plain]), "learning") and pictures_of(gather([run]), "domains")


def sometimes(model, images, labels):
    return [float("nan"), float("inf"), 2.0, 2.0][labels[0] % 4]


def test_users_without_a_value_and_broken_updates_are_left_out_and_said(digits, tmp_path):
    parts = {"metric": sometimes, "method": Breaks, "aggregator": f"{PARTS}:median"}
    run = api.train(digits, out=tmp_path, **parts, **BRIEF | {"users_per_domain": 5})
    assert run.results["sometimes"].item() == 2 and run.users["sometimes"].isna().any()
    assert run.rounds["server.broken_updates"].tolist() == [1, 1]
    assert "without a value" in printed(tmp_path)[-1] and "2 update(s)" in printed(tmp_path)[-1]


def sa(model, images, labels):
    return 0


def test_a_metric_cannot_take_a_columns_name(digits, tmp_path):
    with pytest.raises(ValueError, match="have a column sa already"):
        api.train(digits, metric=sa, out=tmp_path, **BRIEF)


def one_step(model, images, labels, epsilon):
    torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels).backward()
    return (images + epsilon * images.grad.sign()).clamp(0, 1)


def too_far(model, images, labels, epsilon):
    return one_step(model, images, labels, 1.1 * epsilon)


def test_an_attack_of_ones_own_is_scored_like_ours_and_held_to_epsilon(digits, tmp_path):
    run = api.train(digits, out=tmp_path, **BRIEF | {"rounds": 10, "image_size": 16})
    table = api.evaluate(run, ["fgsm", one_step, f"{PARTS}:deepfool"], **ATTACK)
    ours, theirs, foolbox = table.itertuples()
    assert ours.ra == theirs.ra < ours.sa and foolbox.ra < foolbox.sa
    assert foolbox.attack.startswith("parts.py:deepfool@") and foolbox.attack in ours.worst_of
    with pytest.raises(ValueError, match=r"too_far@\w+ must keep within .* Linf radius"):
        api.evaluate(run, too_far, **ATTACK)


def test_a_users_data_is_what_their_model_was_scored_on(digits, tmp_path):
    shares = {name: [list(range(30)), list(range(30, 80))] for name in ("SVHN", "USPS")}
    how = BRIEF | {"partition": shares, "users_per_domain": 2}
    run = api.train(digits, out=tmp_path, **how)
    for user in run.users.itertuples():
        images, labels = run.data(user.user)
        right = run.model(user.user)(images).argmax(1) == labels
        assert 100 * right.double().mean().item() == pytest.approx(user.sa)
        assert len(run.data(user.user, "train")[1]) == user.train_images
