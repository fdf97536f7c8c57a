"""Time per user and peak memory, as users and rounds grow."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.contenders import Job, product, write_noise

_DOMAINS, _IMAGES = 5, 32  # Training images a user.
_TIMED: dict[str, Any] = {"warmup_rounds": 0, "eval_every": 0}
_DIGIT_NET = {"model": "digit-net", "lr": 0.01} | _TIMED
_FEW = _DIGIT_NET | {"users_per_domain": 4, "users_per_round": 2, "max_train": 32, "max_test": 4}
_MEMORY: dict[str, dict[str, Any]] = {
    "digit-net, 500 users": _DIGIT_NET | {"users_per_domain": 100, "max_test": 100, "rounds": 2},
    "small, 1,000 users": {"users_per_domain": 200, "rounds": 5},
    "digit-net, 5 users of 111 images, validated on 111 each, 3 rounds": _DIGIT_NET
    | {"users_per_domain": 1, "at_domains": 1, "max_train": 111, "max_val": 111, "max_test": 111}
    | {"eval_every": 1, "rounds": 3},
    "digit-net, 2 of 20 users a round, 6 rounds": _FEW | {"rounds": 6},
    "digit-net, 2 of 20 users a round, 36 rounds": _FEW | {"rounds": 36},
}
_SAMPLED = _DIGIT_NET | {"users_per_domain": 100, "users_per_round": 50, "malicious_ratio": 0.2}
_SAMPLED |= {"max_test": 100, "eval_attack_steps": 1, "rounds": 3}
_DEFENDED: dict[str, dict[str, Any]] = {
    "mean": {},
    "median": {"aggregator": "median"},
    "multi-krum": {"aggregator": "multi-krum"},
    "multi-krum, under alie": {"aggregator": "multi-krum", "poisoning": "alie"},
}


def _time_per_user(counts: list[int]) -> None:
    print(f"The small model, with {_IMAGES} images a user and a fifth of the users AT")
    times = []
    for users in counts:
        each = users // _DOMAINS
        with tempfile.TemporaryDirectory() as folder:
            write_noise(data := Path(folder, "data"), _DOMAINS, _IMAGES * each * 5 // 4, 28)
            shares = {
                "users_per_domain": each,
                "val_ratio": 0,
                "max_train": "all",
                "max_test": each,
            }
            # Small federations get more rounds, so that each is timed for a while.
            job = Job(_TIMED | shares | {"data": data, "rounds": 1 + max(1, 2000 // users)})
            outcome = product(job, Path(folder))
        times.append(1000 * outcome.round_seconds / (each * _DOMAINS))
        print(f"{users:,} users: {times[-1]:.2f} ms a user, {outcome.peak_bytes / 1e9:.2f} GB")
    print(f"The slowest takes {max(times) / min(times):.2f} times as long a user as the fastest.")


def _memory() -> None:
    print("Peak memory on the built-in data")
    for name, settings in _MEMORY.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {product(Job(settings), Path(folder)).peak_bytes / 1e9:.2f} GB")


def _robust() -> None:
    print("500 users of digit-net, with 50 in each round, and a fifth malicious")
    for name, settings in _DEFENDED.items():
        with tempfile.TemporaryDirectory() as folder:
            outcome = product(Job(_SAMPLED | settings), Path(folder))
        print(f"{name}: {outcome.round_seconds:.1f} s a round, {outcome.peak_bytes / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--only", choices=("time", "memory", "robust"), help="default: all")
    only = parser.parse_args().only
    if only in (None, "time"):
        _time_per_user([50, 500, 5000])
    if only in (None, "memory"):
        _memory()
    if only in (None, "robust"):
        _robust()


if __name__ == "__main__":
    main()
