"""The files for Slurm and Kubernetes keep step with the product."""

import re
import shlex
from importlib.metadata import version

import yaml
from support import ROOT

from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import flag
from fedrbn_ray.config.schema import Settings

JOB = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def test_the_job_and_its_image_have_the_ray_that_is_tested():
    named = JOB["rayClusterSpec"]["rayVersion"]
    assert f"ray[default]=={named}'" in DOCKERFILE
    assert named.split(".")[:2] == version("ray").split(".")[:2]


def test_the_image_copies_files_that_exist_and_the_job_has_flags_that_do():
    copied = [line.split()[:-1] for line in re.findall("^COPY (.*)", DOCKERFILE, re.MULTILINE)]
    assert copied and all((ROOT / name).exists() for names in copied for name in names)
    known = {"--space", "--resume", *map(flag, Settings.names() + Launch.names())}
    assert {word for word in shlex.split(JOB["entrypoint"]) if word.startswith("--")} <= known
