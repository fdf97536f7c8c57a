"""A stored run keeps its split when its data folder now reads otherwise."""

from folders import without_figures
from processes import manifest
from torch import nn

from fedrbn_ray import api
from fedrbn_ray.datasets.loading import list_data
from fedrbn_ray.experiments.reuse import Conditions
from fedrbn_ray.runs.reader import StoredRun


def net(num_classes):
    return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, num_classes))


SETTINGS = {"model": net, "method": "fatbn", "image_size": 4, "users_per_domain": 2}
SETTINGS |= {"attack_steps": 1, "backend": "local"}


@without_figures()
def test_a_run_on_folders_goes_on_with_its_split_beside_text_lists(photos, tmp_path, capsys):
    """Earlier releases ignored the lists, and so stored just what this run stores."""
    whole = api.train(photos, out=tmp_path / "whole", rounds=2, **SETTINGS)
    run = api.train(photos, out=tmp_path / "run", rounds=1, **SETTINGS)
    for domain in ("art", "photo"):
        # As many as the folders' own split has, so that only the pixels tell the two apart.
        for split, numbers in {"train": range(12), "test": range(12, 15)}.items():
            names = enumerate(("blue", "green", "red"))
            rows = (f"{domain}/{name}/{k}.png {label}\n" for label, name in names for k in numbers)
            (photos / f"{domain}_{split}.txt").write_text("".join(rows))

    assert api.evaluate(run, "fgsm", backend="local", check_samples=0)["sa"].equals(
        run.results["sa"]
    )
    assert api.export(run, 0).exists()
    extended = api.train(photos, out=run, rounds=2, resume=True, **SETTINGS)
    assert "keeps the split that it was made with" in " ".join(capsys.readouterr().out.split())
    assert extended.rounds["clean_loss"].equals(whole.rounds["clean_loss"])
    assert extended.results[["ra", "sa"]].equals(whole.results[["ra", "sa"]])

    api.train(photos, out=tmp_path / "new", rounds=1, **SETTINGS)
    new = manifest(tmp_path / "new")["data"]
    reuse = Conditions(list_data(str(photos)), new["fingerprint"], "cpu")
    assert new["layout"] == "text lists" and reuse.same_data(new)
    assert not reuse.same_data(StoredRun(run).manifest["data"])
