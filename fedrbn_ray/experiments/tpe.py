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
    return [
        {
            key: axes[key].rounded(value) if "uniform" in axes[key].kind else value
            for key, value in study.ask(space).params.items()
        }
        for _ in range(count)
    ]
