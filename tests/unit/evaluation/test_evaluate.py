"""`evaluate` and `export`, on runs that were trained in this process."""

import copy
import shutil
import sys
from functools import partial

import foolbox
import numpy as np
import pandas as pd
import pytest
import torch
from folders import as_format_1, printed, trained
from processes import succeed, table
from support import make_settings
from torch import nn
from torch.testing import assert_close

from fedrbn_ray.attacks.autoattack import AutoAttack
from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.attacks.registry import make_attack
from fedrbn_ray.attacks.square import Square
from fedrbn_ray.config.attack import Attack
from fedrbn_ray.config.evaluation import Choice, Evaluation
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.evaluate import _run
from fedrbn_ray.evaluation.export import export_user
from fedrbn_ray.evaluation.stored_model import load_model
from fedrbn_ray.experiments.evaluate import run_evaluation
from fedrbn_ray.runs.jobs import Job, Target
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.robustness import worst_case
from fedrbn_ray.utils.errors import InputError

EPSILON = 8 / 255


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    flags = {"data": "builtin", "rounds": 5, "warmup_rounds": 1, "users_per_domain": 2}
    flags |= {"max_train": 400, "max_val": 20, "max_test": 300, "attack_steps": 3}
    return trained(
        tmp_path_factory.mktemp("run") / "run", "test_bn: [adv, clean, adv-uniform]", **flags
    )


@pytest.fixture
def run(template, tmp_path):
    return shutil.copytree(template, tmp_path / "run")


def evaluate(folder, **given):
    run_evaluation(str(folder), {"check_samples": 0, "backend": "local"} | given, "flags")
    return table(folder, "evaluations")


def export(folder, user, out=None, **given):
    return export_user(StoredRun(folder), user, Choice(**given), out)


def images_of(folder, users=slice(None)):
    run = StoredRun(str(folder))
    dataset = run.dataset(settings := run.settings(next(iter(run.trials))), None)
    people = make_users(dataset.domains, settings)[users]
    rows = np.concatenate([user.test for user in people])
    return torch.tensor(dataset.images[rows]) / 255, torch.tensor(dataset.labels[rows])


@pytest.mark.parametrize("test_bn", ["adv", "adv-uniform", "clean"])
def test_the_runs_own_attack_repeats_its_test(run, test_bn):
    (row,) = evaluate(run, test_bn=test_bn).to_dict("records")
    results, users = (
        table(run, name).query(f"test_bn == '{test_bn}'") for name in ("results", "users")
    )
    assert [[row["ra"], row["sa"]]] == results[["ra", "sa"]].to_numpy().tolist()
    columns = ["user", "domain", "role", "ra", "sa"]
    assert table(run / "evaluations", "users")[columns].equals(
        users[columns].reset_index(drop=True)
    )


def test_stronger_attacks_on_the_same_images(run):
    square = {"attack": "square", "queries": 1}
    for given in ({"attack": "fgsm,pgd"}, {"steps": 30}, square, square | {"restarts": 9}):
        evaluate(run, test_samples=20, **given)
    rows = evaluate(run, test_samples=20, attack="pgd-l2", step_size=0.1)
    fgsm, pgd, longer, once, restarted, l2 = rows.itertuples()
    assert set(rows["images"]) == {200} and rows["sa"].nunique() == 1
    assert fgsm.ra < fgsm.sa and once.ra > restarted.ra and pgd.ra > longer.ra >= pgd.worst_ra > 0
    assert l2.ra < l2.sa and (l2.worst_ra, l2.worst_of) == (l2.ra, "L2 PGD-20 (step 0.2ε) at ε=0.5")
    assert evaluate(run, test_samples=20, steps=30).equals(rows)
    assert any("Square-1 ×9 at ε=8/255 20" in line for line in printed(run, kind="evaluations"))


def test_given_steps_are_one_attack_whatever_a_trial_trained_with():
    attacks = {Evaluation(steps=20).attacks(make_settings(attack_steps=k))[0] for k in (7, 20)}
    assert attacks == {Attack("pgd", EPSILON, 20, 2.5 * EPSILON / 20)}


def test_another_model_under_the_runs_weights_is_told_apart(digits, tmp_path):
    flags = {"data": str(digits), "method": "fatavg", "rounds": 1, "image_size": 16}
    run = trained(tmp_path / "run", "model: [own_code:masked, own_code:no_bn]", **flags)
    with pytest.raises(InputError, match="cannot stand for both"):
        evaluate(run, model="own_code:masked")
    trial = table(run, "results")["trial"][0]
    evaluate(run, trial=trial)
    ours, other = evaluate(run, trial=trial, model="own_code:squashed").itertuples()
    assert pd.isna(ours.warnings) and "not what it was in training" in other.warnings
    assert "not what it was" not in "".join(printed(run, kind="evaluations"))
    with pytest.raises(InputError, match="weights do not fit own_code:no_bn"):
        evaluate(run, trial=trial, model="own_code:no_bn")


def test_the_worst_case_is_per_image_and_within_the_ball():
    def job(name, epsilon, attacked):
        flags = [{0: np.array([*bits]) == "1"} for bits in ("111110", attacked)]
        return Job(
            Target("t", "w", None, "pixel", None), Attack(name, epsilon), 6, False, 1, 0, 0, *flags
        )

    jobs = [job("pgd", 0.2, "011111"), job("fgsm", 0.2, "101111"), job("square", 0.1, "1101111")]
    jobs += [job("pgd", 0.3, "000000"), job("pgd-l2", 0.2, "000000"), job("fgsm", 0.1, "0000")]
    assert worst_case(jobs[0], jobs)[0].tolist() == [False, False, False, True, True, False]


def test_masked_gradients_are_warned_of_and_sound_ones_are_not(run, digits, capsys):
    assert evaluate(run, test_samples=8, check_samples=80)["warnings"].isna().all()
    curve = table(run / "evaluations", "checks").query("attack == 'pgd'")
    assert (255 * curve["epsilon"]).round().tolist() == [2, 4, 8, 16, 32, 255]
    assert curve["ra"].is_monotonic_decreasing and curve["ra"].iloc[-1] == 0
    assert (run / "evaluations/epsilon.png").exists() and "Warning" not in capsys.readouterr().out

    flags = {"data": str(digits), "model": "own_code:masked", "image_size": 16, "epsilon": 0.15}
    folder = trained(run.with_name("masked"), "method: fatavg", users_per_domain=1, **flags)
    (warnings,) = evaluate(folder, check_samples=80)["warnings"]
    assert "change every pixel freely" in warnings and "black-box Square" in warnings
    assert capsys.readouterr().out.count("gradients may be masked") == 2


def test_a_released_run_is_attacked_as_it_was_or_on_pixels(digits, tmp_path):
    run = trained(
        tmp_path / "run", "threat_model: released", preset="quick", data=str(digits), rounds=3
    )
    with pytest.raises(InputError, match="pass --threat-model pixel"):
        evaluate(run, attack="square")
    evaluate(run)
    released, pixel = evaluate(run, threat_model="pixel").itertuples()
    assert released.ra == table(run, "results")["ra"][0] != pixel.ra and released.sa == pixel.sa


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"attack": "pdg"}, "did you mean 'pgd'"),
        ({"epsilon": "4/255,8"}, "did you mean 8/255"),
        ({"attack": "autoattack", "steps": 5}, "steps has no effect on autoattack"),
        ({"attack": "pgd,pgd-l2", "epsilon": 0.1}, "by itself"),
        ({"trial": "fedrbn"}, "unknown trial 'fedrbn'.*the run has fedrbn_seed=0"),
    ],
)
def test_a_bad_request_is_refused(run, given, message):
    with pytest.raises(InputError, match=message):
        evaluate(run, **given)


def test_other_data_and_damaged_weights_are_refused(run, digits):
    with pytest.raises(InputError, match="not the data that the run had"):
        evaluate(run, data=str(digits))
    (weights,) = run.glob("trials/*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        evaluate(run)


def test_another_trials_weights_are_refused_where_no_result_names_them(run):
    file = as_format_1(run) / "manifest.json"
    file.write_text(file.read_text().replace('"normalize": "half"', '"normalize": "none"'))
    with pytest.raises(InputError, match="another trial's: its normalize is half, not none"):
        export(run, 0)


def test_a_random_model_is_remarked_on_everywhere(digits, tmp_path):
    flags = {"data": str(digits), "model": "own_code:noisy", "rounds": 1}
    run = trained(tmp_path / "run", "method: fatavg", **flags)
    assert "is random" in table(run, "results")["notes"][0]
    assert "is random" in evaluate(run)["warnings"][0]
    with pytest.raises(InputError, match="is random"):
        export(run, 0)


def test_repeated_flags_add_up(run):
    flags = ["--attack", "fgsm", "--attack", "pgd", "--epsilon", "0.01", "--epsilon", "0.02"]
    _run([str(run), *flags, "--backend", "local", "--test-samples", "1", "--check-samples", "0"])
    assert table(run, "evaluations")["epsilon"].tolist() == [0.01, 0.02] * 2


@pytest.fixture(scope="module")
def exported(template):
    model = torch.load(export(template, 1, template.with_name("user.pt")), weights_only=False)
    return model, *images_of(template, slice(2))


@pytest.mark.parametrize(
    ("ours", "theirs", "epsilon"),
    [
        (PGD, foolbox.attacks.LinfPGD, EPSILON),
        (partial(PGD, norm="l2"), foolbox.attacks.L2PGD, 0.7),
    ],
)
def test_without_a_random_start_pgd_makes_foolboxs_images(exported, ours, theirs, epsilon):
    model, x, y = exported
    # In float32, one rounding that turns the sign of a tiny gradient sends an image another way.
    model, x = copy.deepcopy(model).double(), x.double()
    attack = theirs(abs_stepsize=epsilon / 4, steps=7, random_start=False)
    _, expected, _ = attack(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=epsilon)
    attacked = ours(epsilon, 7, None, epsilon / 4)(model, x, y)
    assert (attacked - x).abs().max() > 0.02
    assert_close(attacked, expected, rtol=0, atol=1e-7)


def test_cw_makes_the_images_of_foolboxs_pgd_on_its_carlini_wagner_margin(exported):
    class Theirs(foolbox.attacks.LinfPGD):
        def get_loss_fn(self, model, labels):
            def loss(inputs):
                logits, rows = model(inputs), range(len(labels))
                rivals = foolbox.attacks.carlini_wagner.best_other_classes(logits, labels)
                return -(logits[rows, labels] - logits[rows, rivals] + 50).maximum(0).sum()

            return loss

    model, x, y = copy.deepcopy(exported[0]).double(), exported[1].double(), exported[2]
    theirs = Theirs(abs_stepsize=2 / 255, steps=30, random_start=False)
    _, expected, _ = theirs(foolbox.PyTorchModel(model, (0, 1)), x[:40], y[:40], epsilons=EPSILON)
    (cw,) = Evaluation(attack="cw", attack_start="none").attacks(make_settings(preset="cifar10"))
    assert_close(make_attack(cw, None, set())(model, x[:40], y[:40]), expected, rtol=0, atol=1e-7)
    assert not PGD(EPSILON, 30, None, 2 / 255)(model, x[:40], y[:40]).allclose(expected)


def test_fgsm_makes_foolboxs_images(exported):
    model, x, y = exported
    (fgsm,) = Evaluation(attack="fgsm").attacks(make_settings())
    theirs = foolbox.attacks.FGSM()(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=EPSILON)[1]
    assert_close(make_attack(fgsm, torch.Generator(), set())(model, x, y), theirs)


def test_with_a_random_start_ra_is_within_a_point_of_foolboxs(exported, record_property):
    model, x, y = exported
    torch.manual_seed(0)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=1.25 * EPSILON / 7, steps=7)
    theirs = attack(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=EPSILON)[1]
    ours = PGD(EPSILON, 7, torch.Generator().manual_seed(0))(model, x, y)
    clean, ours, theirs = (
        100 * (model(z).argmax(1) == y).float().mean() for z in (x, ours, theirs)
    )
    assert ours < clean - 5 and abs(ours - theirs) <= 1


@pytest.mark.slow
def test_autoattack_leaves_no_more_than_pgd(digits, tmp_path):
    flags = {"data": str(digits), "users_per_domain": 1, "image_size": 16, "epsilon": 0.13}
    run = trained(tmp_path / "run", "attack_steps: 2", rounds=8, batch_size=8, **flags)
    pgd, auto = evaluate(run, attack="pgd,autoattack", test_samples=8).itertuples()
    assert auto.ra <= pgd.ra and auto.ra < auto.sa == pgd.sa and pgd.worst_ra == auto.ra


@pytest.mark.parametrize("classes", [2, 3, 4])
def test_attacks_stay_in_the_ball_and_take_few_classes(classes):
    torch.manual_seed(0)
    f, x = nn.Sequential(nn.Flatten(), nn.Linear(192, classes)), torch.rand(4, 3, 8, 8)
    y, warnings = f(x).argmax(1), set()
    for attack in (AutoAttack(0.2, 0, warnings, "standard"), Square(0.2, 200, torch.Generator())):
        attacked = attack(f, x, y)
        assert (attacked - x).abs().max() <= 0.2 + 1e-6 and attacked.equal(attacked.clamp(0, 1))
        assert not (f(attacked).argmax(1) == y).any()
    assert not warnings
    shifts = (PGD(0.5, 1, torch.Generator(), 0.1, "l2")(f, x, y) - x).flatten(1).norm(dim=1)
    assert 0.4 < shifts.min() <= shifts.max() <= 0.5 + 1e-6


WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["fedrbn_ray", "own_code", "torchvision", "ray"]))
import torch
for file in sys.argv[1:]:
    new = file.endswith(".pt2")
    model = torch.export.load(file).module() if new else torch.load(file, weights_only=False)
    torch.save(model(torch.load(f"{file}.images")).detach(), f"{file}.logits")
"""


@pytest.mark.slow
def test_an_exported_model_gives_the_runs_logits_with_torch_alone(run, digits, tmp_path):
    space = "model: [own_code:Branching, resnet18]\nthreat_model: released\nmax_train: 8"
    other = trained(
        tmp_path / "other", space, data=str(digits), users_per_domain=2, rounds=1, lr=0.01
    )
    cases = [(run, {}), (run, {"test_bn": "clean"})]
    cases += [(other, {"trial": name}) for name in table(other, "results")["trial"]]
    expected = {}
    for folder, given in cases:
        file, stored = export(folder, 3, **given), StoredRun(str(folder))
        model = load_model(stored, given.get("trial", "fedrbn_seed=0"), Choice(**given))
        dataset = stored.dataset(model.spec.settings, None)
        user = make_users(dataset.domains, model.spec.settings)[3]
        (f := model.spec.network()).load(f.place(model.shared | model.local[3]))
        images = torch.tensor(dataset.images[user.test])
        expected[file] = f.fixed(model.bn)(model.spec.inputs(images, f)).detach()
        torch.save(images / 255, f"{file}.images")
    assert [file.name for file in expected] == [
        "user3.pt",
        "user3-clean.pt",
        "user3.pt2",
        "user3.pt",
    ]
    succeed([sys.executable, "-c", WITH_TORCH_ALONE, *expected], tmp_path)
    for file, logits in expected.items():
        assert_close(torch.load(f"{file}.logits"), logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(*[*expected.values()][:2], atol=1e-2)

    network = torch.load(next(iter(expected)), weights_only=False)
    assert type(network.network.bn1) is nn.BatchNorm2d and not network.training
    assert not [name for name in network.state_dict() if "adv" in name or "clean" in name]
    for user, message in [(3, "name one trial"), (10, "are 0 to 9"), (-1, "are 0 to 9")]:
        with pytest.raises(InputError, match=message):
            export(other if user == 3 else run, user)
