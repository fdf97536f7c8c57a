"""The data behind the page's table of trials, and its comparison of two."""

import base64
import math
from collections.abc import Iterable
from typing import Any

from fedrbn_ray.config.wording import value_text
from fedrbn_ray.reporting.configurations import (
    ASR,
    MEASURES,
    Configuration,
    SeedResult,
    measures,
    varied,
)
from fedrbn_ray.reporting.labels import method_text, model_text
from fedrbn_ray.reporting.results import Results

_CURVES = {"val_ra": "validation RA", "val_sa": "validation SA", "val_asr": "validation ASR"}
_CURVES["clean_loss"] = "clean loss"
_SCORES = MEASURES | ASR | {"val_ra": "val RA", "val_sa": "val SA"}
_SCORES |= {"unseen_ra": "unseen RA", "unseen_sa": "unseen SA", "macs": "MACs"}


def explorer_data(results: Results) -> dict[str, Any]:
    pictures: dict[str, int] = {}  # Most trials share their clean images.
    trials = [
        _trial(config, number, seed, pictures)
        for config in results.configs
        for number, seed in sorted(config.by_seed.items())
    ]
    scores = [
        name
        for name in (_SCORES | measures(results.configs)).values()
        if any(name in t["scores"] for t in trials)
    ]
    settings = [*dict.fromkeys(["method", *varied(results.configs), "seed"])]
    return {
        "settings": settings,
        "scores": scores,
        "trials": trials,
        "pictures": [*pictures],
        "severalRuns": len(results.runs) > 1,
    }


def _trial(config: Configuration, number: int, seed: SeedResult, pictures: dict[str, int]) -> Any:
    settings = {name: value_text(name, value) for name, value in config.settings.items()}
    scores = (
        (text, seed.result.get(name, math.nan))
        for name, text in (_SCORES | measures([config])).items()
    )
    rounds, users = seed.rounds, seed.users[["user", "domain", "role", "ra", "sa"]]
    return {
        "name": model_text(seed.trial, seed.test_bn),
        "run": seed.run.name,
        "status": "finished" if seed.result else seed.entry["status"],
        "settings": settings | {"method": method_text(config), "seed": str(number)},
        "scores": {text: value for text, value in scores if math.isfinite(value)},
        "testedRound": seed.result.get("tested_round"),
        "curves": {
            text: _points(zip(rounds["round"], rounds.get(name, ()), strict=False))
            for name, text in _CURVES.items()
        },
        "users": users.to_numpy().tolist() if seed.result else [],
        "examples": _examples(config, seed, pictures) if seed.result else [],
    }


def _points(pairs: Iterable[tuple[int, float]]) -> list[tuple[int, float]]:
    return [(x, float(f"{y:.4g}")) for x, y in pairs if math.isfinite(y)]


def _examples(config: Configuration, seed: SeedResult, pictures: dict[str, int]) -> list[Any]:
    stored = seed.run.outcomes(seed.trial, seed.test_bn)
    return [
        {
            "user": user,
            "side": len(example.clean),
            "classes": [config.classes[k] for k in example.classes],
            "pictures": [
                pictures.setdefault(base64.b64encode(pixels.tobytes()).decode(), len(pictures))
                for pixels in (example.clean, example.attacked)
            ],
        }
        for user, example in (stored.examples.items() if stored else ())
    ]
