"""Named, complete sets of settings."""

from typing import Any

_FEDRBN: dict[str, Any] = {
    "method": "fedrbn",
    "lambda": 0.5,
    "temperature": 0.01,
    "weights": "cosine",
    "test_bn": "adv",
    "clip_norm": 10,
    "users_per_round": "all",
    "at_ratio": 0.2,
    "at_domains": "all",
    "batch_size": 32,
    "seed": 0,
    "epsilon": "8/255",
    "attack_steps": 7,
    "threat_model": "pixel",
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": _FEDRBN
    | {
        "data": "builtin",
        "image_size": 28,
        "model": "small",
        "users_per_domain": 5,
        "val_ratio": 0.15,
        "max_train": 1115,
        "max_val": 200,
        "max_test": 480,
        "lr": 0.1,
        "rounds": 20,
        "warmup_rounds": 4,
        "eval_every": 5,
    },
}
