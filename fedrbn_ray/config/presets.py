"""Named sets of settings. Each lists where it differs from the defaults, which are `quick`."""

from typing import Any

_PAPER: dict[str, Any] = {
    "max_train": "all",
    "max_val": "all",
    "max_test": "all",
    "lr": 0.01,
    "warmup_rounds": 11,
    "eval_every": 1,
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "digits": _PAPER
    | {
        "data": "data/digits",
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
        "pool_images": 2103,  # The size of the smallest domain.
        "val_ratio": 0.6,
        "rounds": 600,
    },
}
