"""The product's server and client against numbers from the paper's released code."""

import numpy as np
import pytest
import sfat_oracle
import torch
from support import SHARED, make_settings, needs_shared, run_rounds, scoring, toy_net

from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.models.quirks import ModelQuirks

pytestmark = needs_shared("oracle.npz")

CASES = {
    "fedrbn_lambda0": {"lambda_": 0},
    "fedrbn_lambda0.5": {"lambda_": 0.5},
    "fedrbn_lambda1": {"lambda_": 1},
    "fedrbn_lambda0.5_uniform": {"lambda_": 0.5, "weights": "uniform"},
    "fedrbn_lambda0.5_clip0.5": {"lambda_": 0.5, "clip_norm": 0.5},
    "fatavg_dbn": {"method": "fatavg-dbn"},
    "fatbn": {"method": "fatbn"},
    "fatavg": {"method": "fatavg"},
}


@pytest.fixture(scope="module")
def oracle():
    with np.load(SHARED / "oracle.npz") as arrays:
        return dict(arrays)


def under(oracle, prefix):
    return {key.removeprefix(prefix): a for key, a in oracle.items() if key.startswith(prefix)}


def oracle_data(oracle):
    shares = [f"user{user}/{split}" for user in range(6) for split in ("train", "test")]
    images, labels = (np.concatenate([oracle[f"{s}_{part}"] for s in shares]) for part in "xy")
    ends = np.cumsum([len(oracle[f"{share}_y"]) for share in shares])
    rows = np.split(np.arange(len(labels)), ends)
    users = [User(u, "toy", u in (0, 2), rows[2 * u], rows[-1], rows[2 * u + 1]) for u in range(6)]
    return Dataset(images, labels, (), 3), users


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("paths", ["plain", "chosen", "every_fast_path"])
def test_matches_the_released_code(oracle, case, paths, request, record_property):
    if paths == "every_fast_path":
        request.getfixturevalue(paths)

    def architecture():
        net = toy_net()
        initial = {name: torch.tensor(a) for name, a in under(oracle, "initial/").items()}
        assert not net.load_state_dict(initial, strict=False).unexpected_keys
        return net

    dataset, users = oracle_data(oracle)
    settings = make_settings(
        lr=0.05, batch_size=6, warmup_rounds=1, normalize="none", attack_start="none", **CASES[case]
    )
    spec = TrialSpec(
        settings,
        architecture,
        shuffle=False,
        quirks=ModelQuirks(plain=paths == "plain"),
    )
    client = Client(dataset)
    state = run_rounds(Trainer(spec, users, client), 4)

    ours = {f"global/{name}": array for name, array in state.shared.items()}
    f = spec.network()
    for user in users:
        local = state.local[user.id]
        ours |= {f"user{user.id}/{name}": a for name, a in (state.shared | local).items()}
        f.load(f.place(state.shared | local))
        for bn in ("clean", "adv"):
            model, y = f.fixed(bn), torch.tensor(dataset.labels[user.test])
            x = spec.inputs(torch.tensor(dataset.images[user.test]), f)
            with torch.no_grad():
                attacked, clean = model(scoring(spec, "test", user.id, 4)(model, x, y)), model(x)
            ours[f"user{user.id}/logits_{bn}_bn"] = clean.numpy()
            ours[f"user{user.id}/attacked_logits_{bn}_bn"] = attacked.numpy()

    errors = {key: np.abs(ours[key] - a).max() for key, a in under(oracle, f"{case}/").items()}
    record_property("largest_error", float(max(errors.values())))
    assert len(errors) >= 8 + 6 * 14
    assert {key: error for key, error in errors.items() if not error <= 1e-9} == {}


@needs_shared("oracle_sfat.npz")
def test_sfat_and_fat_match_sfats_released_code(tmp_path):
    errors = sfat_oracle.errors("local", tmp_path)
    assert len(errors) == 18 and max(errors.values()) < 1e-8
