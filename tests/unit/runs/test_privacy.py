"""What a run keeps of its user's images and machine."""

import io
import socket
import sys
import zipfile

import numpy as np
import pytest
from folders import printed, without_figures

from fedrbn_ray import api

BRIEF = {"backend": "local", "rounds": 1, "attack_steps": 1, "users_per_domain": 2, "image_size": 8}
OWN = """
from torch import nn
from fedrbn_ray.api import Method

def net(num_classes):
    return Net(nn.Flatten(), nn.Linear(192, num_classes))

class Net(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))

class Fails(Method):
    def st_loss(self, step):
        return super().st_loss(step) * {1: 1}[step.round]
"""


def examples(run):
    counts = set()
    for path in run.rglob("outcomes.npz"):
        with np.load(path) as file:
            counts |= {len(file[name]) for name in file if "example" in name}
    return counts


@without_figures()
def test_a_users_images_are_stored_only_while_they_ask(digits, tmp_path):
    def sweep(seeds, **asked):
        api.sweep(
            {"lr": 0.1}, digits, seeds=seeds, out=tmp_path / "run", resume=True, **BRIEF | asked
        )
        page = (tmp_path / "run/report.html").read_text()
        stored = examples(tmp_path / "run")
        assert ('"pictures":[]' in page) != bool(stored)
        return stored

    assert sweep(1) == set()
    assert sweep(2, example_images=3) == {3} and sweep(3) == {3}
    assert sweep(3, example_images=1) == {1}
    assert sweep(3, example_images=0) == set() and sweep(4) == set()


def test_the_built_in_images_are_stored_unless_declined(tmp_path):
    how = BRIEF | {"out": tmp_path, "max_train": 8, "max_val": 4, "max_test": 4}
    api.train(**how)
    assert examples(tmp_path) == {6}
    (tmp_path / "report.html").write_text("with the images")
    api.train(resume=True, example_images=0, **how)
    assert not examples(tmp_path) and not (tmp_path / "report.html").exists()
    api.train(resume=True, **how | {"rounds": 2})
    assert not examples(tmp_path)


def content(path):
    if not zipfile.is_zipfile(data := io.BytesIO(path.read_bytes())):
        return data.getvalue()
    with zipfile.ZipFile(data) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@without_figures()
def test_only_the_manifest_has_absolute_paths(photos, tmp_path):
    (own := tmp_path / "my code/own.py").parent.mkdir()
    own.write_text(OWN)
    (photos / "art/red/notes.doc").touch()
    how, out = BRIEF | {"model": f"{own}:net", "rounds": 2}, tmp_path / "run"
    starts = [
        api.train(photos, method="fatavg", seed=k, out=tmp_path / f"try {k}/first", **how).folder
        for k in range(2)
    ]
    grids = [{"method": "fatavg", "init_from": starts}, {"method": f"{own}:Fails"}]
    with pytest.raises(RuntimeError, match="KeyError"):
        api.sweep({"grids": grids}, photos, out=out, **how)
    api.evaluate(out, backend="local", check_samples=0)
    results = api.load_results(out)
    assert results["init_from"].tolist() == ["try 0/first", "try 1/first"]
    assert results["model"].tolist() == ["own.py:net"] * 2
    assert "no known image type were left out." in "".join(printed(out))
    for suffix in ("pt", "pt2", "onnx"):
        api.export(out, 0, trial=results["trial"][0], out=out / f"user.{suffix}")

    files = [path for path in out.rglob("*") if path.is_file()]
    private = [each.encode() for each in (tmp_path.name, sys.prefix)]
    assert {p.name for p in files if any(each in content(p) for each in private)} <= {
        "manifest.json",
        ".lock",
    }
    names = "".join(str(path.relative_to(out)) for path in files)
    assert len(files) > 30 and tmp_path.name not in names and socket.gethostname() not in names
