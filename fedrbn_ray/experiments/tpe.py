"""Optuna's next draws. Its study is made anew from the scores each time, so it needs no saving."""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna import distributions

from fedrbn_ray.config.distributions import Distribution

_RANDOM_DRAWS = 8  # Before the scores count.


def _converted(axis: Distribution) -> distributions.BaseDistribution:
    if axis.kind == "choice":
        return distributions.CategoricalDistribution(axis.values)
    low, high = axis.values
    if axis.kind == "integer":
        return distributions.IntDistribution(low, high)
    return distributions.FloatDistribution(low, high, log=axis.kind == "log_uniform")


def suggest(
    axes: Mapping[str, Distribution],
    history: Sequence[tuple[dict[str, Any], float]],
    count: int,
    seed: int,
) -> list[dict[str, Any]]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {key: _converted(axis) for key, axis in axes.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_DRAWS, seed=seed % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for draw, score in history:
        study.add_trial(optuna.create_trial(params=draw, distributions=space, value=score))
    draws = [study.ask(space).params for _ in range(count)]
    continuous = [key for key, axis in axes.items() if "uniform" in axis.kind]
    return [draw | {key: axes[key].rounded(draw[key]) for key in continuous} for draw in draws]
