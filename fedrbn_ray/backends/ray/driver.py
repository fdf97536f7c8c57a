"""The driver actor: one Ray Tune trial. Its every step is a round, and the last one the test."""

import logging
import sys
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray import tune

from fedrbn_ray.backends.ray.faults import explain_remote, is_loss
from fedrbn_ray.backends.ray.heartbeat import start_heartbeat
from fedrbn_ray.backends.ray.pool import ActorPool, StoredDataset
from fedrbn_ray.backends.sizing import Sizing
from fedrbn_ray.backends.trial import Event, RunContext, TrialRunner
from fedrbn_ray.backends.warm_up import LastWarmUp
from fedrbn_ray.federated.reports import RoundReport
from fedrbn_ray.runs.layout import MANIFEST
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.utils.errors import StorageError
from fedrbn_ray.utils.plugins import OwnCode


@dataclass(frozen=True)
class SweepContext:
    """What all trials share. It stays out of their configs, which hold no hardware."""

    run: RunContext
    trials: dict[str, Trial]
    sizing: Sizing
    dataset: StoredDataset
    code: dict[tuple[str, ...], OwnCode]  # By `Trial.code`.
    frozen_after: float
    quota: Any  # The actor that knows it, on a cluster that may grow.


def _unless_exiting(error: "sys.UnraisableHookArgs") -> None:
    """Ray ends a driver by raising SystemExit, which looks like a fault if it hits a destructor."""
    if error.exc_type is not SystemExit:
        sys.__unraisablehook__(error)


class Driver(tune.Trainable):
    context: "ray.ObjectRef[SweepContext]"  # Set by a subclass for each pass.

    def setup(self, config: dict[str, Any]) -> None:
        torch.set_num_threads(1)  # The same bits in the server's hooks on every machine.
        sys.unraisablehook = _unless_exiting
        logging.getLogger("ray").setLevel(logging.ERROR)  # Tune takes this start for a slow one.
        self._context = context = ray.get(self.context)
        self._events: list[Event] = []
        self._warm_ups = LastWarmUp()
        self._code = context.trials[config["trial"]["name"]].code
        own = context.code[self._code]
        quota = (lambda: ray.get(context.quota.get.remote())) if context.quota else None
        self._pool = ActorPool(
            context.sizing, context.dataset, own, self._events.append, context.frozen_after, quota
        )
        self._heartbeat = start_heartbeat()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Takes on the next trial with the same actors, which saves their start-up."""
        self._trial = self._context.trials[new_config["trial"]["name"]]
        self._runner: TrialRunner | None = None
        return self._trial.code == self._code

    def step(self) -> dict[str, Any]:
        outcome: Event
        try:
            self._runner = self._runner or self._begin()
            outcome = self._runner.advance()
        except Exception as error:
            if is_loss(error):
                raise  # The sweep starts the trial again, with new actors.
            outcome = explain_remote(error)
        events, self._events[:] = [*self._events, outcome], []
        done = not isinstance(outcome, RoundReport)
        about = {"placements": self._pool.placements(), "heartbeat": self._heartbeat}
        return {"events": events, "done": done, **about}

    def cleanup(self) -> None:
        self._pool.close()

    def _begin(self) -> TrialRunner:
        run = self._context.run
        if MANIFEST not in run.store.names():
            raise StorageError(
                f"node {ray.util.get_node_ip_address()} does not see {run.store}; on a "
                "cluster, --out must be a shared folder or an s3:// URI"
            )
        self._context.code[self._code].install()  # For every trial, as Tune changes directory.
        dataset = ray.get(self._context.dataset)
        return TrialRunner(
            self._trial, run, dataset, self._pool, self._events.append, self._warm_ups
        )
