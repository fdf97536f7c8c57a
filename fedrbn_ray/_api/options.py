"""The types of the API's keyword arguments. docs/settings.md says what each means."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedrbn_ray._methods.base import Method

PathLike: TypeAlias = str | os.PathLike[str]
_Images: TypeAlias = tuple[ArrayLike | Tensor, ArrayLike | Tensor] | Dataset[Any]
Data: TypeAlias = PathLike | Mapping[str, _Images | Mapping[str, _Images]]
Model: TypeAlias = str | Callable[..., nn.Module]
TestBN: TypeAlias = Literal["adv", "adv-uniform", "clean"]
ThreatModel: TypeAlias = Literal["pixel", "released"]
CountOrAll: TypeAlias = int | Literal["all"]


class Resources(TypedDict, total=False):
    actors: int
    cpus_per_actor: float
    gpus_per_actor: float
    address: str


class Options(Resources, total=False):
    preset: str
    reuse: PathLike | Sequence[PathLike]
    track: str

    method: str | type[Method]
    method_settings: Mapping[str, float | str]
    lambda_: float
    temperature: float
    weights: Literal["cosine", "uniform"]
    test_bn: TestBN
    warmup_rounds: int
    clip_norm: float
    prox_mu: float
    fedrob_penalty: float

    users_per_domain: int
    users_per_round: CountOrAll
    share_sizes: Literal["equal", "dirichlet"]
    size_concentration: float
    label_skew: Literal["none", "dirichlet", "classes"]
    label_concentration: float
    classes_per_user: int
    at_ratio: float
    at_domains: int | str | Sequence[str]

    image_size: int
    normalize: Literal["half", "none"]
    augment: Literal["none", "flip-rotate"]
    pool_images: CountOrAll
    val_ratio: float
    max_train: CountOrAll
    max_val: CountOrAll
    max_test: CountOrAll

    model: Model
    rounds: int
    local_epochs: int
    batch_size: int
    lr: float
    lr_schedule: Literal["constant", "cosine"]
    momentum: float
    weight_decay: float
    precision: Literal["float32", "tf32", "bf16"]
    eval_every: int
    seed: int

    epsilon: float
    attack_steps: int
    threat_model: ThreatModel


class ExportOptions(TypedDict, total=False):
    trial: str
    test_bn: TestBN
    model: Model


class EvaluateOptions(Resources, ExportOptions, total=False):
    epsilon: float | Sequence[float]
    steps: int
    step_size: float
    queries: int
    restarts: int
    threat_model: ThreatModel
    test_samples: CountOrAll
    check_samples: int
