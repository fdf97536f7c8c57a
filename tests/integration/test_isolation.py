"""A local run stays on this machine."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest
from processes import TINY, command, succeed

# With loopback alone, a failing run reaches nothing, and strace still shows what it tried.
NAMESPACE = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def can_trace():
    if not all(map(shutil.which, ("strace", "unshare", "ip"))):
        return False
    return subprocess.run([*NAMESPACE, "strace", "true"], capture_output=True).returncode == 0


def addresses(trace, call):
    found = re.findall(rf'\b{call}\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    return {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found}


@pytest.mark.skipif(not can_trace(), reason="needs strace, ip and network namespaces")
def test_a_run_connects_to_and_listens_on_loopback_only(digits, tmp_path):
    log = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", log]
    train = command("train", "--data", digits, *TINY, "--out", tmp_path / "out")
    # Cloud images exempt the metadata servers from their proxy.
    exempt = "169.254.169.254,metadata.google.internal"
    succeed([*NAMESPACE, *strace, *train], no_proxy=exempt, NO_PROXY=exempt)
    trace = log.read_text()
    for call in ("connect", "bind"):
        found = addresses(trace, call)
        assert found and all(address.is_loopback for address in found), found
    assert "htons(53)" not in trace  # A resolver on loopback would pass a name on.


PROXY_SEEN = """
import os
from fedrbn_ray.backends.ray.cluster import start_local
from fedrbn_ray.backends.sizing import Node

def seen():
    return os.environ["http_proxy"], os.environ["no_proxy"]

with start_local(Node(1, 0)):
    import ray
    print(*seen(), *ray.get(ray.remote(seen).remote()))
"""


def test_the_command_and_its_workers_keep_the_users_proxy(private_home):
    own = {"http_proxy": "http://127.0.0.1:9", "no_proxy": "localhost"}
    assert succeed([sys.executable, "-c", PROXY_SEEN], **own).stdout.split() == [*own.values()] * 2
    assert not (private_home / "ray_bootstrap_config.yaml").exists()
