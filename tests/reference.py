"""What a run folder must hold: the numbers that the algorithm gives in one process, without Ray."""

import json

import numpy as np
from processes import manifest, table
from safetensors import safe_open
from safetensors.numpy import load_file
from support import flat, load_dataset, make_settings, same

from fedrbn_ray import load_results
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer


def check_against_one_process(out, data=None):
    """Every trial's files hold the very numbers that the algorithm gives without Ray."""
    results, users, rounds = load_results(out), table(out, "users"), table(out, "rounds")
    for name, trial in manifest(out)["trials"].items():
        settings = make_settings(**trial["settings"])
        dataset = load_dataset(data or settings.data, settings.image_size)
        spec = TrialSpec.of(settings, dataset.num_classes)
        training = Trainer(
            spec, make_users(dataset.domains, settings, dataset.labels), Client(dataset)
        )
        reports = [training.step() for _ in range(settings.rounds)]
        np.testing.assert_allclose(
            rounds[rounds["trial"] == name][["round", "val_ra"]],
            [(report.round, report.val.ra if report.val else np.nan) for report in reports],
            rtol=1e-14,
        )
        final = final_test(
            training, list(dict.fromkeys(point["test_bn"] for point in trial["points"]))
        )
        rows = results[results["trial"] == name].fillna({"test_bn": ""})
        assert rows[["test_bn", "ra", "sa", "tested_round"]].to_numpy().tolist() == [
            [bn or "", *tested.test, final.round] for bn, tested in final.tests.items()
        ]
        assert users["ra"][users["trial"] == name].tolist() == [
            user.ra for tested in final.tests.values() for user in tested.users
        ]
        for file, state in {"model": training.chosen, "last": training.last}.items():
            path = out / trial["folder"] / f"{file}.safetensors"
            expected = {
                f"{owner if owner == 'shared' else f'user{owner}'}/{tensor}": array
                for (owner, tensor), array in flat(state).items()
            }
            assert same(load_file(path), expected)
            with safe_open(path, "numpy") as opened:
                assert json.loads(opened.metadata()["fedrbn"])["round"] == state.round
