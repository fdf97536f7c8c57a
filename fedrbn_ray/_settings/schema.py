"""Every setting, once: its type, its range and its help text."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from fedrbn_ray._settings.catalogue import METHODS, MODELS
from fedrbn_ray._settings.presets import PRESETS
from fedrbn_ray._settings.values import CountOrAll, Domains, Real, Whole, one_of

BUILTIN = "builtin"
TEST_BNS = ("clean", "adv-uniform", "adv")


def _setting(group: str, description: str, **constraints: Any) -> Any:
    return Field(description=description, json_schema_extra={"group": group}, **constraints)


class _Schema(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )

    @classmethod
    def names(cls, group: str | None = None) -> list[str]:
        return [
            field.alias or name
            for name, field in cls.model_fields.items()
            if group is None or field.json_schema_extra == {"group": group}
        ]


class Settings(_Schema):
    """All that decides a trial's result, apart from the device type and the threads per actor."""

    method: Annotated[str, one_of("method", METHODS)] = _setting("method", ", ".join(METHODS))
    lambda_: Real = _setting(
        "method", "weight of an ST user's calibration loss, 0 to 1", alias="lambda", ge=0, le=1
    )
    temperature: Real = _setting("method", "temperature of the similarity softmax", gt=0)
    weights: Annotated[str, one_of("weights", ("cosine", "uniform"))] = _setting(
        "method", "how the AT users' statistics are mixed: cosine or uniform"
    )
    test_bn: Annotated[str, one_of("test BN", TEST_BNS)] = _setting(
        "method", "the statistics that a dual-BN model is tested with: adv, adv-uniform or clean"
    )
    warmup_rounds: Whole = _setting("method", "first rounds, in which lambda counts as 0", ge=0)
    clip_norm: Real = _setting("method", "limit on the calibration gradient's L2 norm", gt=0)
    prox_mu: Real = _setting("method", "weight of FATProx's proximal term", ge=0)
    fedrob_penalty: Real = _setting("method", "FedRob's penalty on the affine shift", gt=0)

    users_per_domain: Whole = _setting("users", "users who share each domain's images", ge=1)
    users_per_round: CountOrAll = _setting("users", "users drawn to train in a round, or all")
    share_sizes: Annotated[str, one_of("share sizes", ("equal", "dirichlet"))] = _setting(
        "users", "the sizes of a domain's users' shares: equal or dirichlet"
    )
    size_concentration: Real = _setting(
        "users", "concentration of Dirichlet-sized shares; lower is more unequal", gt=0
    )
    at_ratio: Real = _setting("users", "share of AT users within each AT domain", ge=0, le=1)
    at_domains: Domains = _setting(
        "users", "domains with AT users: all, the first N, up-to-N, each, or names joined by commas"
    )

    data: str = _setting("data", f"{BUILTIN}, or a folder of domains", min_length=1)
    image_size: Whole = _setting("data", "side that images are resized to", ge=1, le=1024)
    normalize: Annotated[str, one_of("normalisation", ("half", "none"))] = _setting(
        "data", "half (mean 0.5, standard deviation 0.5) or none"
    )
    augment: Annotated[str, one_of("augmentation", ("none", "flip-rotate"))] = _setting(
        "data", "none, or flip-rotate to flip training images and turn them by up to 30 degrees"
    )
    pool_images: CountOrAll = _setting(
        "data", "take the first N of a domain's training pool, or all"
    )
    val_ratio: Real = _setting(
        "data", "share of a domain's training pool kept for validation", ge=0, lt=1
    )
    max_train: CountOrAll = _setting("data", "most training images a domain, or all")
    max_val: CountOrAll = _setting("data", "most validation images a domain, or all")
    max_test: CountOrAll = _setting("data", "most test images a domain, or all")

    model: Annotated[str, one_of("model", MODELS)] = _setting("training", ", ".join(MODELS))
    rounds: Whole = _setting("training", "rounds of one local epoch each", ge=1)
    batch_size: Whole = _setting("training", "images in a mini-batch", ge=2)
    lr: Real = _setting("training", "SGD learning rate", gt=0)
    precision: Annotated[str, one_of("precision", ("float32", "tf32", "bf16"))] = _setting(
        "training", "of training, not of evaluation: float32, tf32 (CUDA only) or bf16"
    )
    eval_every: Whole = _setting(
        "training", "rounds between validations; 0 tests the last round unvalidated", ge=0
    )
    seed: Whole = _setting("training", "seed of every random draw", ge=0)

    epsilon: Real = _setting("attack", "L-infinity radius, for pixels in [0, 1]", ge=0)
    attack_steps: Whole = _setting("attack", "PGD steps, in training and evaluation", ge=1)
    threat_model: Annotated[str, one_of("threat model", ("pixel", "released"))] = _setting(
        "attack", "pixel, or released to compare with the paper's Digits numbers"
    )

    @field_validator("epsilon")
    @classmethod
    def _epsilon_is_not_in_grey_levels(cls, epsilon: float) -> float:
        if epsilon >= 1:
            raise ValueError(
                f"must be below 1, as pixels are in [0, 1]; did you mean {epsilon:g}/255?"
            )
        return epsilon

    @model_validator(mode="after")
    def _validation_has_images(self) -> Self:
        if self.eval_every and not self.val_ratio:
            raise ValueError(
                "val_ratio 0 leaves no validation images; raise it, or set eval_every to 0"
            )
        return self


class Launch(_Schema):
    """Where and how a command runs. None of it belongs to a trial, so none of it can be swept."""

    preset: Annotated[str, one_of("preset", PRESETS)] = _setting(
        "run", f"the settings to start from: {', '.join(PRESETS)}", default="quick"
    )
    out: str | None = _setting(
        "run",
        "folder or s3:// URI for the results (default: a new one in runs/)",
        default=None,
        min_length=1,
    )
    actors: Whole | None = _setting(
        "resources", "client actors per trial (default: fills the machine)", default=None, ge=1
    )
    cpus_per_actor: Real = _setting(
        "resources", "CPUs that a client actor holds; may be a fraction", default=1.0, ge=0.01
    )
    gpus_per_actor: Real | None = _setting(
        "resources",
        "share of a GPU that a client actor holds (default: 0.25 or more where there is CUDA)",
        default=None,
        ge=0,
        le=1,
    )
    address: str | None = _setting(
        "resources",
        "HOST:PORT of a Ray cluster to join, or auto (default: starts a local one)",
        default=None,
        min_length=1,
    )
