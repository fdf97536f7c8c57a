"""Named, complete sets of settings."""

from typing import Any

_FEDRBN: dict[str, Any] = {
    "method": "fedrbn",
    "lambda": 0.5,
    "temperature": 0.01,
    "weights": "cosine",
    "test_bn": "adv",
    "clip_norm": 10,
    "prox_mu": 1e-3,
    "fedrob_penalty": 10,
    "users_per_round": "all",
    "share_sizes": "equal",
    "size_concentration": 1,
    "label_skew": "none",
    "label_concentration": 0.5,
    "classes_per_user": 2,
    "at_ratio": 0.2,
    "at_domains": "all",
    "batch_size": 32,
    "local_epochs": 1,
    "lr_schedule": "constant",
    "momentum": 0,
    "weight_decay": 0,
    "precision": "float32",
    "seed": 0,
    "epsilon": "8/255",
    "attack_steps": 7,
    "threat_model": "pixel",
}

_PAPER = _FEDRBN | {
    "max_train": "all",
    "max_val": "all",
    "max_test": "all",
    "lr": 0.01,
    "warmup_rounds": 11,
    "eval_every": 1,
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": _FEDRBN
    | {
        "data": "builtin",
        "image_size": 28,
        "normalize": "half",
        "augment": "none",
        "model": "small",
        "users_per_domain": 5,
        "val_ratio": 0.15,
        "pool_images": "all",
        "max_train": 1115,
        "max_val": 200,
        "max_test": 480,
        "lr": 0.1,
        "rounds": 20,
        "warmup_rounds": 4,
        "eval_every": 5,
    },
    "digits": _PAPER
    | {
        "data": "data/digits",
        "image_size": 28,
        "normalize": "half",
        "augment": "none",
        "model": "digit-net",
        "users_per_domain": 10,
        "pool_images": 2229,  # Partitions 0 to 2.
        "val_ratio": 0.5,
        "rounds": 500,
    },
    "domainnet": _PAPER
    | {
        "data": "data/domainnet",
        "image_size": 256,
        "normalize": "none",
        "augment": "flip-rotate",
        "model": "alexnet",
        "users_per_domain": 5,
        "pool_images": 2103,  # The size of the smallest domain.
        "val_ratio": 0.6,
        "rounds": 600,
    },
}
