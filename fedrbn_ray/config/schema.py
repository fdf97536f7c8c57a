"""Every setting, once: its type, its default, its range and its help text.

A stored run that lacks a setting reads it as its default, so a new one's default must be what
earlier releases did.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fedrbn_ray.config.catalogue import METHODS, MODELS, TIMM
from fedrbn_ray.config.domains import Domains
from fedrbn_ray.config.presets import PRESETS
from fedrbn_ray.config.values import CountOrAll, Real, Whole, one_of

BUILTIN = "builtin"
# What a method's own settings start with, so that no later setting of ours can take their names.
OWN = "method."
_REFERENCE = r".+:[^:]+"
_OTHER_MODELS = rf"[\w-]+|{TIMM}[\w.-]+|{_REFERENCE}"


def setting(group: str, default: Any, description: str, **constraints: Any) -> Any:
    extra: dict[str, Any] = {"group": group}
    return Field(default, description=description, json_schema_extra=extra, **constraints)


def check_epsilon(epsilon: float) -> float:
    if epsilon >= 1:
        raise ValueError(f"must be below 1, as pixels are in [0, 1]; did you mean {epsilon:g}/255?")
    return epsilon


def _not_in_percent(share: Any) -> Any:
    if re.fullmatch(r"[1-9][0-9]|100", str(share).strip()):
        raise ValueError(f"must be a share of 1; did you mean {share}%?")
    return share


Epsilon = Annotated[Real, AfterValidator(check_epsilon)]
Share = Annotated[Real, BeforeValidator(_not_in_percent)]
TestBN = Annotated[str, one_of("test BN", ("clean", "adv-uniform", "adv"))]
ThreatModel = Annotated[str, one_of("threat model", ("pixel", "released"))]


class Schema(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        validate_default=True,
    )

    @classmethod
    def names(cls, group: str | None = None) -> list[str]:
        return [
            field.alias or name
            for name, field in cls.model_fields.items()
            if group is None or field.json_schema_extra == {"group": group}
        ]


class Settings(Schema):
    """All that decides a trial's result, apart from the device type and the threads per actor."""

    model_config = ConfigDict(extra="allow")  # The method's own, which it checks itself.

    method: Annotated[str, one_of("method", METHODS, _REFERENCE)] = setting(
        "method", "fedrbn", f"{', '.join(METHODS)}, or module:name"
    )
    lambda_: Real = setting(
        "method", 0.5, "weight of an ST user's calibration loss, 0 to 1", alias="lambda", ge=0, le=1
    )
    temperature: Real = setting("method", 0.01, "temperature of the similarity softmax", gt=0)
    weights: Annotated[str, one_of("weights", ("cosine", "uniform"))] = setting(
        "method", "cosine", "how the AT users' statistics are mixed: cosine or uniform"
    )
    test_bn: TestBN = setting(
        "method",
        "adv",
        "the statistics that a dual-BN model is tested with: adv, adv-uniform or clean",
    )
    warmup_rounds: Whole = setting("method", 4, "first rounds, in which lambda counts as 0", ge=0)
    clip_norm: Real = setting("method", 10, "limit on the calibration gradient's L2 norm", gt=0)
    prox_mu: Real = setting("method", 0.001, "weight of FATProx's proximal term", ge=0)
    fedrob_penalty: Real = setting("method", 10, "FedRob's penalty on the affine shift", gt=0)

    users_per_domain: Whole = setting("users", 5, "users who share each domain's images", ge=1)
    users_per_round: CountOrAll = setting("users", "all", "users drawn to train in a round, or all")
    share_sizes: Annotated[str, one_of("share sizes", ("equal", "dirichlet"))] = setting(
        "users", "equal", "the sizes of a domain's users' shares: equal or dirichlet"
    )
    size_concentration: Real = setting(
        "users", 1, "concentration of Dirichlet-sized shares; lower is more unequal", gt=0
    )
    label_skew: Annotated[str, one_of("label skew", ("none", "dirichlet", "classes"))] = setting(
        "users", "none", "how a domain's users' training classes differ: none, dirichlet or classes"
    )
    label_concentration: Real = setting(
        "users", 0.5, "concentration of Dirichlet label skew; lower is more skewed", gt=0
    )
    classes_per_user: Whole = setting(
        "users", 2, "classes that a user trains on under that skew", ge=1
    )
    at_ratio: Share = setting("users", 0.2, "share of AT users within each AT domain", ge=0, le=1)
    at_domains: Domains = setting(
        "users",
        "all",
        "domains with AT users: all, the first N, up-to-N, each, or names joined by commas; "
        "a name such as 02 or a,b goes in double quotes, as in '\"02\"'",
    )

    data: str = setting("data", "builtin", f"{BUILTIN}, or a folder of domains", min_length=1)
    image_size: Whole = setting("data", 28, "side that images are resized to", ge=1, le=1024)
    normalize: Annotated[str, one_of("normalisation", ("half", "imagenet", "none"))] = setting(
        "data",
        "half",
        "half (mean 0.5, standard deviation 0.5), imagenet or none, unless the model has its own",
    )
    augment: Annotated[str, one_of("augmentation", ("none", "flip-rotate"))] = setting(
        "data",
        "none",
        "none, or flip-rotate to flip training images and turn them by up to 30 degrees",
    )
    pool_images: CountOrAll = setting(
        "data", "all", "take the first N of a domain's training pool, or all"
    )
    val_ratio: Share = setting(
        "data", 0.15, "share of a domain's training pool kept for validation", ge=0, lt=1
    )
    max_train: CountOrAll = setting("data", 1115, "most training images a domain, or all")
    max_val: CountOrAll = setting("data", 200, "most validation images a domain, or all")
    max_test: CountOrAll = setting("data", 480, "most test images a domain, or all")

    model: Annotated[str, one_of("model", MODELS, _OTHER_MODELS)] = setting(
        "training",
        "small",
        f"{', '.join(MODELS)}, a torchvision name such as resnet18, {TIMM}NAME or module:factory",
    )
    init_from: str = setting(
        "training",
        "none",
        "weights to start from: a run, a file, pretrained for a model's published ones, or none",
        min_length=1,
    )
    rounds: Whole = setting("training", 20, "communication rounds", ge=1)
    local_epochs: Whole = setting("training", 1, "epochs that a user trains in a round", ge=1)
    batch_size: Whole = setting("training", 32, "images in a mini-batch", ge=2)
    lr: Real = setting("training", 0.1, "SGD learning rate", gt=0)
    lr_schedule: Annotated[str, one_of("schedule", ("constant", "cosine"))] = setting(
        "training", "constant", "constant, or cosine to lower the rate from round to round"
    )
    momentum: Real = setting("training", 0, "SGD momentum, which restarts every round", ge=0, lt=1)
    weight_decay: Real = setting("training", 0, "SGD weight decay, on every parameter", ge=0)
    precision: Annotated[str, one_of("precision", ("float32", "tf32", "bf16"))] = setting(
        "training", "float32", "of training, not of evaluation: float32, tf32 (CUDA only) or bf16"
    )
    eval_every: Whole = setting(
        "training", 5, "rounds between validations; 0 tests the last round unvalidated", ge=0
    )
    seed: Whole = setting("training", 0, "seed of every random draw", ge=0)

    epsilon: Epsilon = setting("attack", "8/255", "L-infinity radius, for pixels in [0, 1]", ge=0)
    attack_steps: Whole = setting("attack", 7, "PGD steps, in training and evaluation", ge=1)
    threat_model: ThreatModel = setting(
        "attack", "pixel", "pixel, or released to compare with the paper's Digits numbers"
    )

    @property
    def own(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _validation_has_images(self) -> Self:
        if self.eval_every and not self.val_ratio:
            advice = "raise it, or set eval_every to 0"
            raise ValueError(f"val_ratio 0 leaves no validation images; {advice}")
        return self

    @model_validator(mode="after")
    def _one_rule_sizes_the_shares(self) -> Self:
        if self.label_skew != "none" and self.share_sizes != "equal":
            raise ValueError("label_skew sets the shares' sizes itself, so leave share_sizes equal")
        return self


# These act through nothing but the users that they make, so two values may come to the same trial.
MAKES_USERS = [
    *("users_per_domain", "share_sizes", "size_concentration"),
    *("label_skew", "label_concentration", "classes_per_user"),
    *("at_ratio", "at_domains"),
    *("pool_images", "val_ratio", "max_train", "max_val", "max_test"),
]
# Each is read only while that other setting has that value.
_ONLY_IF = {
    "size_concentration": ("share_sizes", "dirichlet"),
    "label_concentration": ("label_skew", "dirichlet"),
    "classes_per_user": ("label_skew", "classes"),
}


def switched_off(values: Mapping[str, Any]) -> set[str]:
    """The settings that another's value leaves unread."""
    return {name for name, (other, value) in _ONLY_IF.items() if values[other] != value}


# Trials that differ in one of these face another task, so their scores do not rank them.
TASK = frozenset(
    {*Settings.names("users"), *Settings.names("data"), *Settings.names("attack"), "seed"}
) - {"normalize", "augment"}


class Searching(Schema):
    """The keys of a space file that say how its random axes are drawn, and its trials judged."""

    samples: Whole = Field(default=10, ge=1)
    search: Annotated[str, one_of("search", ("random", "optuna"))] = "random"
    search_seed: Whole = Field(default=0, ge=0)
    wave: Whole = Field(default=4, ge=1)
    early_stopping: Annotated[str, one_of("early stopping", ("none", "asha"))] = "none"


def _runs(given: Any) -> Any:
    runs = given.split(",") if isinstance(given, str) else given
    if not (isinstance(runs, list | tuple) and all(isinstance(run, str) and run for run in runs)):
        raise ValueError("must be the folders or s3:// URIs of runs, with commas between")
    return runs


class Launch(Schema):
    """Where and how a command runs. None of it belongs to a trial, so none of it can be swept."""

    preset: Annotated[str, one_of("preset", PRESETS)] = setting(
        "run", "quick", f"the settings to start from: {', '.join(PRESETS)}"
    )
    out: str | None = setting(
        "run",
        None,
        "folder or s3:// URI for the results (default: a new one in runs/)",
        min_length=1,
    )
    reuse: Annotated[tuple[str, ...], BeforeValidator(_runs)] | None = setting(
        "run",
        None,
        "runs, joined by commas, whose finished trials are not trained again (default: none)",
    )
    track: Annotated[str, one_of("tracker", ("none", "wandb", "mlflow", "wandb,mlflow"))] = setting(
        "run", "none", "also log to wandb, mlflow or wandb,mlflow"
    )
    backend: Annotated[str, one_of("back end", ("ray", "local"))] = setting(
        "resources", "ray", "ray, or local to run in this process, where a debugger works"
    )
    actors: Whole | None = setting(
        "resources", None, "client actors per trial (default: fills the machine)", ge=1
    )
    cpus_per_actor: Real = setting(
        "resources", 1.0, "CPUs that a client actor holds; may be a fraction", ge=0.01
    )
    gpus_per_actor: Real | None = setting(
        "resources",
        None,
        "share of a GPU that a client actor holds (default: 0.25 or more where there is CUDA)",
        ge=0,
        le=1,
    )
    address: str | None = setting(
        "resources",
        None,
        "HOST:PORT of a Ray cluster to join, or auto (default: starts a local one)",
        min_length=1,
    )

    @property
    def trackers(self) -> list[str]:
        return [] if self.track == "none" else self.track.split(",")
