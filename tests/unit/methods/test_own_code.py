"""The user's own methods and models, without Ray."""

import pickle
import sys

import numpy as np
import pytest
from folders import Dictated, printed, trained
from processes import TINY, command, manifest, succeed, table
from support import (
    SHARED,
    OneEach,
    flat,
    make_settings,
    make_trials,
    needs_shared,
    run_rounds,
    same,
    toy_data,
    toy_federation,
)

from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.experiments.dry_step import DrySteps
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.federated.model_checks import model_facts
from fedrbn_ray.federated.reports import RoundReport
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.reporting.report import write_report
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import OwnCode

DOMAINS = [Domain(name, range(100), range(50)) for name in "ab"]


def plan(*points):
    return make_trials([make_settings(**point) for point in points], DOMAINS, 10)


@pytest.mark.parametrize(("own", "ours"), [("Plain", "fatavg"), ("Derived", "fedrbn")])
def test_an_empty_subclass_is_its_parent(own, ours):
    states = (run_rounds(toy_federation(method=name), 3) for name in (f"own_code:{own}", ours))
    assert same(*map(flat, states))
    first, second = plan({"method": f"own_code:{own}"}, {"method": ours})
    assert (first.macs, first.cost.paper_macs) == (second.macs, second.cost.paper_macs)
    assert first.name == f"{own}_seed=0"


@pytest.mark.parametrize(
    ("values", "st", "at"),
    [
        ({"lambda_": 0}, (3, 3), (20, 24)),
        ({"lambda_": 0.5, "attack_steps": 2}, (6, 6), (10, 9)),
        ({"lambda_": 1}, (4, 4), (20, 24)),
        ({"method": "fedrob"}, (3, 3), (7, 9)),
        ({"method": "trades"}, (3, 3), (21, 25)),
        ({"method": "mart"}, (3, 3), (20, 24)),
        ({"method": "calfat"}, (3, 3), (18, 25)),
        ({"method": "fatbn-fgsm"}, (4, 4.5), (20, 24)),
    ],
)
def test_passes_are_counted_as_the_formulas_have_them(values, st, at):
    counted = DrySteps(TrialSpec.of(make_settings(**values), 3), toy_data()[1]).passes
    assert [passes[:2] for passes in counted] == [st, at]


def test_own_settings_are_typed_swept_and_ignored_for_other_methods(tmp_path):
    space = (
        "method: [own_code:Tunable, fatbn]\nmethod.beta: [1/2, 3]\nmethod.on: yes\nlambda: [0, 1]"
    )
    run = Dictated(tmp_path / "run", space)
    assert [trial.name for trial in run.trials] == [
        *("Tunable_beta=0.5_seed=0", "Tunable_beta=3_seed=0", "fatbn_seed=0")
    ]
    own = {"method.beta": 0.5, "method.kind": "a", "method.count": 1, "method.on": True}
    assert [trial.settings.own for trial in run.trials[::2]] == [own, {}]
    assert TrialSpec.of(run.trials[1].settings, 10).method.beta == 3
    results = table(run.finish_all(), "results")
    assert results["method.beta"].fillna(-1).tolist() == [0.5, 3, -1]
    assert printed(run.path)[2].startswith("method method.beta RA")
    write_report(gather([run.path]))
    assert Dictated(run.path, space, resume=True).folder.finished
    with pytest.raises(InputError, match=r"method\.count was 1 and is now 2"):
        Dictated(run.path, space, resume=True, **{"method.count": "2"})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"method": "own_code:Tunable", "method.bta": 1}, "did you mean 'method.beta'"),
        ({"method": "own_code:Tunable", "method.kind": "c"}, "must be 'a' or 'b'"),
        ({"method": "own_code:Tunable", "method.beta": "nan"}, "finite"),
        ({"method": "own_code:Tunable", "method.count": "1.5"}, "integer"),
        ({"method": "trades", "method.beta": "-1"}, "greater than or equal to 0"),
        ({"method.beta": 1}, "fedrbn has no settings of its own"),
        ({"method": "own_code:no_bn"}, "no subclass of"),
        ({"method": "own_code:Absent"}, "cannot load own_code:Absent: AttributeError"),
        ({"method": "absent:Method"}, "No module named 'absent'"),
        ({"method": "absent.py:Method"}, "there is no file"),
        ({"method": "own_code:Peeks"}, r"must have reads = \('lambda',\) \(own_code.py, line \d+"),
        ({"method": "own_code:ForgetsAdv"}, "never updates BN_a"),
        ({"method": "own_code:Misspelt"}, "did you mean 'at_loss'"),
        ({"method": "own_code:MisspeltSwitch"}, "did you mean 'local_bn'"),
        ({"method": "own_code:InheritsMisspelt"}, "did you mean 'server_update'"),
        ({"method": "own_code:NeverPropagates"}, "only a subclass of FedRBN"),
        ({"method": "own_code:Unreduced"}, "st_loss must return a tensor of one number"),
        ({"method": "own_code:Resets", "method.beta": 3}, "overwrites the setting beta"),
        ({"method": "own_code:Leaks"}, "attack adds to the weights' gradient"),
        ({"method": "own_code:GoesAround"}, "skips the normalisation"),
        ({"method": "own_code:SiloBN"}, "keeps none of conv1.weight"),
        ({"method": "own_code:Shadows"}, "its setting attack hides that hook"),
        ({"method": "own_code:NoHook"}, "unknown hook 'train_step'"),
        ({"method": "own_code:WrongBN"}, "not 'adversarial'"),
        ({"method": "own_code:Negative"}, "finite weight of 0 or more"),
        ({"method": "own_code:KeepsNumbers"}, "step.kept holds tensors"),
        ({"method": "own_code:HalfFedRBN"}, "needs local_bn and dual_bn"),
        ({"model": "resnet-18"}, "did you mean 'resnet18'"),
        ({"model": "own_code:probabilities"}, "leave its softmax out"),
        ({"model": "own_code:too_few"}, r"logits of shape \(images, 10\)"),
        ({"model": "own_code:other_size"}, "cannot run on images of 3×28×28"),
        ({"model": "own_code:_LAYERS"}, "name a function"),
        ({"model": "builtins:dict"}, "must return a torch.nn.Module"),
        *(
            ({"model": "own_code:no_bn", "method": method}, f"{method} works through BatchNorm")
            for method in ("fedrbn", "fatbn", "fatavg-dbn")
        ),
    ],
)
def test_a_mistake_is_named_before_any_training(values, message):
    with pytest.raises(InputError, match=message):
        plan(values)


def test_a_network_without_bn_trains_under_the_methods_that_need_none(digits, tmp_path):
    space = "method: [fatavg, fatprox, fedrob, trades, mart, sfat, calfat]\nlabel_skew: dirichlet"
    flags = {"data": str(digits), "model": "own_code:no_bn", "image_size": 8, "rounds": 2}
    results = table(trained(tmp_path / "run", space, **flags), "results")
    assert len(results) == 7 and results["ra"].notna().all()


def test_attention_is_counted_and_shared_layers_are_not_converted_twice():
    facts = model_facts(TrialSpec.of(make_settings(model="own_code:attention", image_size=8), 10))
    projections, scores, hidden = 24 * 8 * 32, 2 * 24 * 24 * 8, 24 * 2 * 8 * 16
    assert facts.forward_macs == projections + scores + hidden + 1920
    spec = TrialSpec.of(make_settings(model="own_code:always_the_same"), 10)
    assert spec.network().module is not spec.network().module


def test_what_stays_local_is_not_averaged():
    state = run_rounds(toy_federation(method="own_code:OwnHead"), 1)
    assert set(state.local[0]) == {"fc2.weight", "fc2.bias"} and "fc2.weight" not in state.shared
    assert not np.array_equal(state.local[0]["fc2.weight"], state.local[1]["fc2.weight"])


def test_a_methods_draws_are_seeded_and_what_it_keeps_is_its_users_own():
    first, second = (run_rounds(toy_federation(method="own_code:Noisy"), 2) for _ in range(2))
    assert same(flat(first), flat(second))
    assert not np.array_equal(first.kept[1]["head"], first.kept[3]["head"])


def test_a_hook_on_a_layer_is_called_and_a_loss_is_the_mean_of_its_own_batches(every_fast_path):
    server = toy_federation(method="own_code:Features")
    assert server.run_round(server.initial_state())[1].losses["rare"] == 3


def test_an_attack_that_calls_backward_does_not_train_the_weights():
    states = (
        run_rounds(toy_federation(method=f"own_code:{name}"), 1)
        for name in ("ByGrad", "ByBackward")
    )
    assert same(*map(flat, states))


def test_a_frozen_layer_does_not_reach_the_next_user():
    servers = (
        toy_federation(method="own_code:Freezes", clients=kind) for kind in (Client, OneEach)
    )
    assert same(*(flat(run_rounds(server, 2)) for server in servers))


def test_a_snapshot_stays_as_it_was_and_is_counted():
    server = toy_federation(method="own_code:Distils", fast=False)
    assert server.run_round(server.initial_state())[1].losses["drift"] == 0
    spec = TrialSpec.of(make_settings(method="own_code:Distils"), 3)
    assert DrySteps(spec, server.users).passes[0].needed == 1 + 1 + 3


def test_testing_on_an_untouched_bn_is_noted():
    training = toy_federation(method="own_code:Unpropagated", rounds=1, image_size=8)
    training.step()
    assert final_test(training, ["adv"]).notes == [
        "2 users' adversarial BN was never trained or received"
    ]


def test_methods_of_one_name_are_told_apart():
    trials = plan({"method": "own_code:Fatbn"}, {"method": "fatbn"})
    assert [trial.name for trial in trials] == ["own_code+Fatbn_seed=0", "fatbn_seed=0"]


def test_a_new_loss_gets_a_column_which_outlasts_a_resume(tmp_path):
    run = Dictated(tmp_path / "run", "lr: 1")
    for round_, losses in enumerate([{"clean": 1}, {"mine": 2}], 1):
        run.folder.on_round(run.trials[0], RoundReport(round_, 1, losses, None))
    run = Dictated(run.path, "lr: 1", resume=True)
    run.folder.on_round(run.trials[0], RoundReport(3, 1, {"mine": 3}, None))
    rounds = table(run.path, "rounds").fillna(0)
    assert rounds[["clean_loss", "mine_loss"]].to_numpy().tolist() == [[1, 0], [0, 2], [0, 3]]


@pytest.mark.parametrize("space", ["lr_schedule: cosine", "method: own_code:Scheduled"])
def test_a_schedule_cannot_be_extended(tmp_path, space):
    run = Dictated(tmp_path / "run", space)
    assert run.trials[0].effective["warmup_rounds"] == 4  # `reads` adds to the parent's.
    with pytest.raises(InputError, match="number of rounds cannot change"):
        Dictated(run.finish_all(), space, resume=True, rounds=30)


def test_own_code_arrives_where_its_files_are_not(tmp_path):
    code = OwnCode.of(["own_code:Tunable", "own_code:masked"])
    settings = make_settings(
        method="own_code:Tunable", model="own_code:masked", **{"method.kind": "c"}
    )
    (tmp_path / "sent").write_bytes(
        pickle.dumps((code._replace(directory=tmp_path / "gone"), settings))
    )
    script = """
import importlib.util, pickle
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.registry import with_own_settings
code, settings = pickle.load(open("sent", "rb"))
code.install()
module = TrialSpec.of(settings, 3).network().module
print(importlib.util.find_spec("own_code"), type(module).__name__)
try:
    with_own_settings([settings])
except Exception as error:
    print(error)
"""
    lines = succeed([sys.executable, "-c", script], tmp_path).stdout.splitlines()
    assert lines == ["None Masked", "method.kind is 'c', but must be 'a' or 'b'"]


def test_a_file_that_another_module_hides_is_not_passed_over(tmp_path):
    (tmp_path / "random.py").write_text("def random(): ...")
    with pytest.raises(InputError, match="another module is called random"):
        plugins.find("random:random", tmp_path)


@needs_shared("data/office_caltech_10")
@pytest.mark.slow
def test_resnet18_trains_under_fedrbn_on_office_caltech(tmp_path):
    flags = ["--data", SHARED / "data/office_caltech_10", "--model", "resnet18", *TINY]
    flags += ["--users-per-domain", 2, "--rounds", 2, "--lr", 0.01, "--image-size", 32]
    flags += ["--max-train", 8, "--max-val", 2, "--max-test", 2, "--backend", "local"]
    succeed(command("train", *flags, "--out", tmp_path))
    assert table(tmp_path, "rounds")["calibration_loss"].notna().tolist() == [False, True]
    assert manifest(tmp_path)["trials"]["fedrbn_seed=0"]["status"] == "finished"


@pytest.mark.parametrize(("method", "trials"), [("fatavg", 1), ("own_code:Plain", 2)])
def test_shares_that_make_the_same_users_are_merged_for_built_in_methods_alone(method, trials):
    assert len(plan(*({"method": method, "at_ratio": r} for r in (0.15, 0.2)))) == trials


def test_a_setting_without_effect_is_remarked_on(digits, tmp_path):
    space = "method: own_code:Tunable\ngrids: [{method.count: [1, 2]}, {method.beta: 1}]"
    flags = {"data": str(digits), "rounds": 1, "image_size": 8, "users_per_domain": 2}
    remarks = gather([trained(tmp_path / "run", space, **flags)]).remarks
    names = "Tunable_beta=2_count=1_seed=0, Tunable_beta=2_count=2_seed=0"
    assert remarks == [f"method.count made no difference to {names}."]
