"""Ray's own W&B and MLflow callbacks, given a trial's numbers by round."""

import os
from typing import Any

from ray import tune

from fedrbn_ray.federated.reports import FinalReport, RoundReport
from fedrbn_ray.utils.errors import InputError

_PROJECT = "fedrbn-ray"


class _Numbers:
    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        if isinstance(report := result["events"][-1], RoundReport | FinalReport):
            last = trial.config["trial"]["settings"]["rounds"]
            step = {"training_iteration": last if isinstance(report, FinalReport) else report.round}
            super().log_trial_result(iteration, trial, report.metrics() | step)  # type: ignore[misc]


def _wandb(run: str) -> tune.Callback:
    from ray.air.integrations.wandb import WandbLoggerCallback

    class Wandb(_Numbers, WandbLoggerCallback): ...

    return Wandb(project=os.getenv("WANDB_PROJECT", _PROJECT), group=run)


def _mlflow(run: str) -> tune.Callback:
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    class MLflow(_Numbers, MLflowLoggerCallback): ...

    experiment = os.getenv("MLFLOW_EXPERIMENT_NAME", _PROJECT)
    return MLflow(experiment_name=experiment, tags={"run": run})


def trackers(names: list[str], run: str) -> list[tune.Callback]:
    callbacks = []
    for name in names:
        try:
            callbacks.append({"wandb": _wandb, "mlflow": _mlflow}[name](run))
            callbacks[-1].setup()  # Tune would bury a missing key or server in a traceback.
        except Exception as error:
            raise InputError(f"cannot log to {name}: {error}") from None
    return callbacks
