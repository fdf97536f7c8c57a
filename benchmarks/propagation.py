"""One round's propagation for many users with digit-net's BN, against the plain way to write it.

python -m benchmarks.propagation [USERS]
"""

import sys
import time
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray.config.request import resolve
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.server import Server
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import initial_state
from fedrbn_ray.methods.fedrbn import FedRBN
from fedrbn_ray.methods.views import ByUser, ServerRound
from fedrbn_ray.models.arrays import Arrays

_DOMAINS, _TURNS = 5, 3


class Plain(FedRBN):
    """As release 0.4 did it: on one thread in float64, with each user copied and checked."""

    def propagate(self, server: ServerRound, sources: ByUser, targets: ByUser) -> ByUser:
        def stacked(users: ByUser, statistics: str) -> dict[str, Tensor]:
            names = (f"{bn}.{statistics}_{m}" for bn in server.bn_layers for m in ("mean", "var"))
            return {n: torch.stack([own[n] for own in users.values()]).double() for n in names}

        theirs, ours = stacked(sources, "clean"), stacked(targets, "clean")
        unit = torch.nn.functional.normalize
        cosines = sum((unit(ours[name]) @ unit(theirs[name]).T for name in ours), torch.tensor(0))
        alpha = (cosines / len(ours) / self.settings.temperature).softmax(dim=1)
        server.log_alpha(alpha)
        mixed = {name: alpha @ rows for name, rows in stacked(sources, "adv").items()}
        return {
            user: {name: rows[row].to(own[name].dtype) for name, rows in mixed.items()}
            for row, (user, own) in enumerate(targets.items())
        }


def propagated(count: int, plain: bool, model: str = "digit-net") -> tuple[float, list[Arrays]]:
    """The seconds, and the ST users' tensors. Every fifth user of a domain is AT."""
    rng, nobody = np.random.default_rng(0), np.arange(0)
    users = [User(k, "", k // _DOMAINS % 5 == 0, nobody, nobody, nobody) for k in range(count)]
    spec = TrialSpec.of(resolve({"model": model})[1][0], 10)
    state, names = initial_state(spec, users)

    def near(arrays: Arrays, spread: float) -> Arrays:
        return {n: a + spread * rng.random(a.shape, np.float32) for n, a in arrays.items()}

    domains = [near(state.local[0], 1) for _ in range(_DOMAINS)]
    local = {user.id: near(domains[user.id % _DOMAINS], 0.3) for user in users}
    state = replace(state, local=local, trained=frozenset(local))
    server, targets = Server(spec, users, names, state), [u.id for u in users if not u.at]
    if plain:
        server.method.__class__ = Plain
    start = time.perf_counter()
    local = server.propagate(state, state.sources(users), targets)
    return time.perf_counter() - start, [local[k] for k in targets]


def largest_difference(first: list[Arrays], second: list[Arrays]) -> float:
    pairs = zip(first, second, strict=True)
    return max(float(np.abs(a[name] - b[name]).max()) for a, b in pairs for name in a)


def main(users: str = "10000") -> None:
    torch.set_num_threads(1)  # As in a driver.
    shares = []
    for _ in range(_TURNS):
        (before, plain), (now, ours) = (propagated(int(users), each) for each in (True, False))
        shares.append(now / before)
        print(f"plain: {before:.2f} s, fedrbn-ray: {now:.2f} s")
    print(f"It takes {median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f}) of the time.")
    print(f"The statistics, of about 1, differ by {largest_difference(plain, ours):.0e} at most.")


if __name__ == "__main__":
    main(*sys.argv[1:])
