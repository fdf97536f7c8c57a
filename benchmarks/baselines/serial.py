"""One process that trains every user in turn, with a thread on every core.

python -m benchmarks.baselines.serial JOB OUTCOME THREADS
"""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.baselines.job import DEVICE, User, load_job, save_outcome
from benchmarks.baselines.networks import Net, Settings, State
from benchmarks.baselines.plain import evaluate, local_epoch, propagate


def run_round(
    net: Net, shared: State, bns: list[State], users: list[User], round_: int, settings: Settings
) -> tuple[State, list[State]]:
    images = sum(len(user.train[1]) for user in users)
    mean, trained = {name: torch.zeros_like(tensor) for name, tensor in shared.items()}, []
    for user, bn in zip(users, bns, strict=True):
        net.layers.load_state_dict(shared | bn)
        local_epoch(net, user.train, user.at, round_, settings)
        for name, tensor in net.shared().items():
            mean[name].add_(tensor, alpha=len(user.train[1]) / images)
        trained.append(net.bn())
    if net.dual:
        propagate(trained, [user.at for user in users], settings)
    return mean, trained


def run_trial(
    settings: Settings, users: list[User], checkpoint: Path
) -> tuple[list[float], list[float], list[float], State]:
    """Each round's seconds in training and in all, the test scores of the best round, and the
    last weights."""

    def score(shared: State, bns: list[State], split: str) -> Tensor:
        scores = []
        for user, bn in zip(users, bns, strict=True):
            net.layers.load_state_dict(shared | bn)
            scores.append(evaluate(net, getattr(user, split), settings, split == "test"))
        return torch.stack(scores).mean(0)

    torch.manual_seed(settings["seed"])
    net = Net(settings).to(DEVICE)
    state = chosen = {k: v.clone() for k, v in net.shared().items()}, [net.bn() for _ in users]
    seconds, whole, best, every = [], [], -1.0, settings["eval_every"]
    for round_ in range(1, settings["rounds"] + 1):
        start = time.perf_counter()
        state = run_round(net, *state, users, round_, settings)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if not every:
            chosen = state
        elif round_ % every == 0 or round_ == settings["rounds"]:
            val = float(score(*state, "val").mean())
            if val > best:
                chosen, best = state, val
        torch.save(state, checkpoint)
        whole.append(time.perf_counter() - start)
    return seconds, whole, score(*chosen, "test").tolist(), state[0]


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(int(sys.argv[3]))
    job = load_job(sys.argv[1])
    checkpoint = Path(sys.argv[2]).with_name("checkpoint.pt")
    trials = [run_trial(trial, job.users, checkpoint) for trial in job.trials]
    seconds, whole, _, shared = trials[0]
    scores = [scores for _, _, scores, _ in trials]
    save_outcome(sys.argv[2], shared, round_seconds=seconds, whole_seconds=whole, scores=scores)
