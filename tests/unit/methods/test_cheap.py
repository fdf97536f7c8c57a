"""Free AT and N-FGSM against their authors' code, and kept perturbations under label skew."""

import pytest
import torch
from support import flat, make_settings, run_rounds, same, toy_data, toy_federation, toy_net

from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.methods.calfat import CalFAT

# fc2's bias and bn1's running mean, from the training loops of pdejorge/N-FGSM (d1cf004) and
# mahyarnajibi/FreeAdversarialTraining (d707740). They had this network and noise, and two epochs of
# these batches in order. Free AT's replayed the first and the third twice.
THEIRS = {
    "fatbn-nfgsm": [
        0.322388284914,
        0.334576962952,
        -0.261043179382,
        0.321547387501,
        0.357408945964,
        -0.363677221789,
        -0.236432119839,
    ],
    "fatbn-free": [
        0.36672766801,
        0.425831523172,
        -0.396637122697,
        0.24395934465,
        0.254866577746,
        -0.25033562621,
        -0.131957368222,
    ],
}


def network():
    net = toy_net()
    for parameter in net.parameters():
        parameter.data.view(-1).copy_((1 + torch.arange(parameter.numel()).double() ** 2).sin() / 2)
    return net


def noise(tensor, low, high):
    shares = torch.arange(64).double().view(8, 8) * 37 % 64 / 63
    return tensor.copy_(low + (high - low) * shares)


@pytest.mark.parametrize("method", THEIRS)
def test_it_gives_the_weights_of_its_authors_code(method, monkeypatch):
    own = {"method.replays": 2} if method == "fatbn-free" else {}
    settings = make_settings(method=method, batch_size=4, at_ratio=0, **own)
    dataset, users = toy_data(sizes=(16,), at=())
    monkeypatch.setattr(torch.Tensor, "uniform_", noise)
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda *_, **__: None)
    monkeypatch.setattr(torch.nn.init, "uniform_", lambda *_, **__: None)
    trainer = Trainer(TrialSpec(settings, network, 3, shuffle=False), users, Client(dataset))
    state = run_rounds(trainer, 2)
    ours = [*state.shared["fc2.bias"], *state.local[0]["bn1.clean_mean"]]
    assert ours == pytest.approx(THEIRS[method], abs=1e-9)


@pytest.mark.parametrize(("method", "passes"), [("fatbn-free", 3), ("fatbn-nfgsm", 5)])
@pytest.mark.parametrize("images", [8, 10, 14])
def test_its_cost_is_the_same_for_any_last_batch(method, passes, images):
    federation = toy_federation(toy_data(sizes=(images,), at=()), method=method, local_epochs=2)
    assert run_rounds(federation, 1).work["st.needed"] == passes * 2 * images


@pytest.mark.parametrize(
    ("at", "other", "equal"),
    [(range(4), "calfat", True), ((0,), "calfat", False), ((), "fatbn-carry-view", False)],
)
def test_calfat_carry_is_calfat_but_for_its_st_users(at, other, equal):
    federations = (toy_federation(toy_data(at=at), method=name) for name in ("calfat-carry", other))
    assert same(*(flat(run_rounds(each, 2)) for each in federations)) == equal


def test_calfat_carry_calibrates_its_st_users_logits(monkeypatch):
    def trained(method):  # In the first epoch, no image has a perturbation yet.
        return flat(run_rounds(toy_federation(toy_data(at=()), method=method), 1))

    calibrated = trained("calfat-carry")
    assert all(calibrated[k] == pytest.approx(a, abs=1e-12) for k, a in trained("calfat").items())
    monkeypatch.setattr(CalFAT, "_log_prior", lambda *_: 0)
    assert not same(calibrated, trained("calfat-carry"))
