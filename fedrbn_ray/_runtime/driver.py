"""The driver actor: one Ray Tune trial, whose every step is a round."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.users import make_users
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import Server
from fedrbn_ray._federation.training import Training
from fedrbn_ray._federation.weights_file import save_state
from fedrbn_ray._runtime.actors import ActorPool
from fedrbn_ray._runtime.allocator import keep_freed_memory
from fedrbn_ray._runtime.sizing import Plan
from fedrbn_ray._settings.schema import Settings


@dataclass(frozen=True)
class SweepContext:
    """What all trials share. It stays out of their configs, which hold no hardware."""

    plan: Plan
    dataset: "ray.ObjectRef[Dataset]"
    folders: dict[str, Path]


class Driver(tune.Trainable):
    def setup(self, config: dict[str, Any], context: SweepContext) -> None:  # type: ignore[override]
        torch.set_num_threads(1)  # The same bits in propagation on every machine.
        keep_freed_memory()
        self._context = context
        self._pool = ActorPool(context.plan, context.dataset)
        self._placements = self._pool.placements()
        self._dataset = ray.get(context.dataset)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Takes on the next trial with the same actors, which saves their start-up."""
        trial = new_config["trial"]
        self._folder = self._context.folders[trial["name"]]
        self._settings = Settings.model_validate(trial["settings"])
        self._test_bns = trial["test_bns"]
        recipe = Recipe.of(self._settings, self._dataset.num_classes)
        users = make_users(self._dataset.domains, self._settings)
        self._training = Training(Server(recipe, users, self._pool, trial["forward_macs"]))
        return True

    def step(self) -> dict[str, Any]:
        training = self._training
        result: dict[str, Any] = {"round_report": training.step(), "done": training.finished}
        if training.finished:
            save_state(self._folder / "last.safetensors", training.last, self._settings)
            save_state(self._folder / "model.safetensors", training.chosen, self._settings)
            final = training.test(self._test_bns)
            result |= {"final_report": final, "placements": self._placements}
        return result

    def cleanup(self) -> None:
        self._pool.close()
