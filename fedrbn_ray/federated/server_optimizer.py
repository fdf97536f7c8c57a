"""The server's step: an optimiser along the mean update, and the weights' moving average."""

from dataclasses import replace

import numpy as np

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.federated.state import State
from fedrbn_ray.models.arrays import Arrays


def server_step(
    settings: Settings, before: Arrays, mean: Arrays, moments: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns the parameters in `before` after the step, and the next moments. These are FedAvgM
    (Hsu et al. 2019), and FedAdam and FedYogi as in Algorithm 2 of Reddi et al. 2021."""
    kind, beta1, beta2 = settings.server_optimizer, settings.server_momentum, settings.server_beta2
    auto, tau = 1 if kind == "momentum" else 0.01, settings.server_tau
    lr = auto if isinstance(settings.server_lr, str) else settings.server_lr
    after, new = {}, {}
    for name, x in before.items():
        delta, m = mean[name] - x, moments.get(f"m/{name}", 0)
        if kind == "momentum":
            step = new[f"m/{name}"] = beta1 * m + delta
        else:
            v, square = moments.get(f"v/{name}", tau**2), delta**2
            m = new[f"m/{name}"] = beta1 * m + (1 - beta1) * delta
            if kind == "adam":
                v = new[f"v/{name}"] = beta2 * v + (1 - beta2) * square
            else:
                v = new[f"v/{name}"] = v - (1 - beta2) * square * np.sign(v - square)
            step = m / (np.sqrt(v) + tau)
        after[name] = np.asarray(x + lr * step)
    return after, new


def with_average(state: State, decay: float) -> State:
    """Round r of R counts with decay^(R − r), so the initial weights never count."""
    old, share = state.average or state, (1 - decay) / (1 - decay**state.round)

    def moved(before: Arrays, now: Arrays) -> Arrays:
        """Masks and counters stay exact."""
        changed = (n for n, a in now.items() if a.dtype.kind == "f" and (a != before[n]).any())
        return now | {n: np.asarray(before[n] + share * (now[n] - before[n])) for n in changed}

    local = {user: moved(old.local[user], own) for user, own in state.local.items()}
    return replace(state, average=State(state.round, moved(old.shared, state.shared), local))
