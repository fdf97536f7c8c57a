"""Running the commands as real processes."""

import json
import os
import subprocess
import sys

import pandas as pd

TINY = ["--users-per-domain", "4", "--rounds", "3", "--warmup-rounds", "1", "--eval-every", "2"]
TINY += ["--batch-size", "8", "--attack-steps", "2"]


def command(name, *flags):
    return [sys.executable, "-m", f"fedrbn_ray.{name}", *map(str, flags)]


def environment(**values):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""} | values


def run(argv, cwd=None, **env):
    return subprocess.run(
        argv, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=400
    )


def succeed(argv, cwd=None, **env):
    done = run(argv, cwd, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def table(folder, name):
    return pd.read_csv(folder / f"{name}.csv")
