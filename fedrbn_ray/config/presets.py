"""Named sets of settings. Each lists where it differs from the defaults, which are `quick`."""

from typing import Any

from fedrbn_ray.config.catalogue import WITH_OWN_LOSS

_UNCUT: dict[str, Any] = {"max_train": "all", "max_val": "all", "max_test": "all"}
_PAPER = _UNCUT | {"lr": 0.01, "warmup_rounds": 11, "eval_every": 1}

# What the protocols of SFAT and CalFAT share. Both choose their round on test data, and we do not.
_CIFAR10: dict[str, Any] = _PAPER | {
    "data": "data/cifar10",
    "image_size": 32,
    "normalize": "none",
    "val_ratio": 0.02,
    "test_set": "whole",
    "at_ratio": 1,
    "aggregation": "uniform",
    "momentum": 0.9,
    "attack_steps": 10,
    "attack_step_size": "2/255",
    "eval_attack_steps": 20,
}
_CALFAT = _CIFAR10 | {
    "label_skew": "dirichlet",
    "label_concentration": 0.1,
    "min_user_images": 10,
    "augment": "crop-flip",
    "batch_size": 128,
    "weight_decay": 2e-3,
    "rounds": 150,
}

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "full": _UNCUT,  # The images give it their size.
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
    "cifar10-sfat": _CIFAR10
    | {
        "method": "sfat",
        "model": "nin",
        "label_skew": "shards",
        "at_loss": "adversarial",
        "rounds": 100,
        "local_epochs": 10,
    },
    "cifar10-calfat": _CALFAT
    | {"method": "calfat", "model": "calfat-cnn", "at_loss": "adversarial"}
    | {"label_skew": "dirichlet-capped"},
    "cifar10": _CALFAT | {"method": "calfat-carry", "model": "cifar-resnet18", "at_ratio": 0.2},
}
# On CIFAR-10, these methods run as their authors' code does.
_AS_RELEASED: dict[str, dict[str, Any]] = {
    "sfat": {"method.rank": "current", "method.factor": 1.2},
    "calfat": {"method.scale": 10, "method.absent": 1},
}


def preset_for(name: str, values: dict[str, Any], method: str) -> dict[str, Any]:
    """A preset's loss does not bind a method that has its own."""
    values = values | (_AS_RELEASED.get(method, {}) if name.startswith("cifar10") else {})
    return values | ({"at_loss": "mixed"} if method in WITH_OWN_LOSS else {})
