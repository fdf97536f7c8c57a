"""The field's protocols, and fine-tuning, under Ray."""

import json
import sys

import odd_models
import pytest
import torch
from processes import succeed
from safetensors.numpy import load_file
from support import ROOT, needs_shared, same

pytestmark = pytest.mark.slow


@needs_shared("oracle_sfat.npz")
def test_sfat_and_fat_match_sfats_released_code_on_actors(tmp_path):
    output = succeed([sys.executable, ROOT / "tests/sfat_oracle.py", "ray"], tmp_path).stdout
    errors = json.loads(output.splitlines()[-1])
    assert len(errors) == 18 and max(errors.values()) < 1e-8


def test_frozen_weights_a_partition_and_the_parts_have_the_local_back_ends_bits(tmp_path, digits):
    torch.save(odd_models.Base(3).state_dict(), tmp_path / "start.pt")
    shares = [[*range(k, 80, 3)] for k in range(3)]
    (tmp_path / "users.json").write_text(json.dumps({"SVHN": shares, "USPS": shares}))
    flags = f"""--model {ROOT}/tests/odd_models.py:lora --init-from start.pt --data {digits}
        --image-size 8 --partition users.json --at-ratio 1 --attack-budgets 2,0,1 --rounds 3
        --warmup-rounds 1 --at-loss trades --server-optimizer yogi --augment crop-flip
        --test-set whole --actors 2 --evaluate cw""".split()
    for backend in ("ray", "local"):
        train = [sys.executable, "-m", "fedrbn_ray.train", "--backend", backend, "--out", backend]
        succeed([*train, *flags], tmp_path)
    ray, local = tmp_path / "ray", tmp_path / "local"
    assert same(*(load_file(run / "last.safetensors") for run in (ray, local)))
    for table in ("users.csv", "evaluations.csv"):
        assert (ray / table).read_text() == (local / table).read_text()
