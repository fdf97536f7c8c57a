"""Ray's own autoscaler, on made-up nodes."""

import shutil
import subprocess
import sys

import pytest
from processes import TINY, succeed
from reference import check_against_one_process
from support import ROOT

# It reaches nothing, and all of its processes end with the first.
APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "--map-root-user"]
APART += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_run_apart():
    return shutil.which("unshare") and not subprocess.run([*APART, "true"]).returncode


@pytest.mark.slow
@pytest.mark.skipif(not can_run_apart(), reason="needs ip, and network and PID namespaces")
def test_a_sweep_starts_with_no_worker_gains_two_and_loses_one(digits, tmp_path):
    (space := tmp_path / "space.yaml").write_text("lambda: [0.5, 1]")
    flags = ["--space", space, "--data", digits, *TINY, "--rounds", 60, "--eval-every", 20]
    flags += ["--max-actors", 2]
    script = [sys.executable, ROOT / "tests/autoscaled.py", tmp_path, *flags]
    output = succeed([*APART, *map(str, script)], PYTHONPATH=str(ROOT)).stdout
    assert "workers at first: 0" in output and "workers in use: 2 of 2" in output
    assert "now has 1 node(s) with CPUs, and had 2" in output and "died" in output
    check_against_one_process(tmp_path / "out")
