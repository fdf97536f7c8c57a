"""The driver actor: one Ray Tune trial. Its every step is a round, and the last one the test."""

import traceback
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray import tune

from fedrbn_ray import _plugins
from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.users import make_users
from fedrbn_ray._errors import StorageError
from fedrbn_ray._federation.checkpoints import Checkpoints, release
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import Server
from fedrbn_ray._federation.training import Training
from fedrbn_ray._federation.weights_file import weights_file
from fedrbn_ray._records import MANIFEST, FinalReport
from fedrbn_ray._runtime.allocator import keep_freed_memory
from fedrbn_ray._runtime.causes import describe, is_loss
from fedrbn_ray._runtime.pool import ActorPool
from fedrbn_ray._runtime.sizing import Plan
from fedrbn_ray._settings.schema import Settings
from fedrbn_ray._storage.store import Store


@dataclass(frozen=True)
class SweepContext:
    """What all trials share. It stays out of their configs, which hold no hardware."""

    plan: Plan
    dataset: "ray.ObjectRef[Dataset]"
    fingerprint: str
    store: Store
    folders: dict[str, str]
    plugins: dict[str, _plugins.Plugin]


class Driver(tune.Trainable):
    def setup(self, config: dict[str, Any], context: SweepContext) -> None:  # type: ignore[override]
        torch.set_num_threads(1)  # The same bits in propagation on every machine.
        keep_freed_memory()
        self._context = context
        self._notices: list[str] = []
        self._release = release()
        _plugins.install(context.plugins)
        self._pool = ActorPool(context.plan, context.dataset, context.plugins, self._notices.append)
        self._dataset = ray.get(context.dataset)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Takes on the next trial with the same actors, which saves their start-up."""
        self._trial = new_config["trial"]
        self._settings = Settings.model_validate(self._trial["settings"])
        self._folder = self._context.folders[self._trial["name"]]
        self._training: Training | None = None
        return True

    def step(self) -> dict[str, Any]:
        try:
            result = self._advance()
        except Exception as error:
            if is_loss(error):
                raise  # The sweep starts the trial again, with new actors.
            traceback.print_exc()
            result = {"failure": describe(error), "done": True}
        result["notices"] = self._notices.copy()
        self._notices.clear()
        return result

    def cleanup(self) -> None:
        self._pool.close()

    def _advance(self) -> dict[str, Any]:
        training = self._training = self._training or self._begin()
        # Only now, when the round before is in rounds.csv, so that a restart leaves no gap there.
        self._checkpoints.save(training.standing, final=training.finished)
        if training.finished:
            final = self._finish(training)
            return {"final_report": final, "placements": self._pool.placements(), "done": True}
        report = training.step()
        self._checkpoints.trained_with |= {
            f"{self._release}{each.device_name} with {each.threads} thread(s){self._code}"
            for each in self._pool.placements()
        }
        return {"round_report": report}

    @property
    def _code(self) -> str:
        plugins, names = self._context.plugins, (self._settings.method, self._settings.model)
        return "".join(f", {name} at {plugins[name].digest}" for name in names if name in plugins)

    def _begin(self) -> Training:
        context, settings = self._context, self._settings
        if MANIFEST not in context.store.names():
            raise StorageError(
                f"node {ray.util.get_node_ip_address()} does not see {context.store}; on a "
                "cluster, --out must be a shared folder or an s3:// URI"
            )
        self._checkpoints = Checkpoints(context.store, self._folder, settings, context.fingerprint)
        standing = self._checkpoints.load(self._notices.append)
        if standing:
            self._notices.append(f"continued from round {standing.last.round}")
        recipe = Recipe.of(settings, self._dataset.num_classes)
        users = make_users(self._dataset.domains, settings, self._dataset.labels)
        return Training(Server(recipe, users, self._pool, self._trial["image_costs"]), standing)

    def _finish(self, training: Training) -> FinalReport:
        for name, state in {"last": training.last, "model": training.chosen}.items():
            path = f"{self._folder}/{name}.safetensors"
            self._context.store.write(path, weights_file(state, self._settings))
        final = training.test(self._trial["test_bns"])
        mixed = sorted(self._checkpoints.trained_with)
        # The manifest will name what tested it, which may have trained no round at all.
        ours = (each.startswith(self._release) and each.endswith(self._code) for each in mixed)
        if len(mixed) > 1 or not all(ours):
            note = f"it trained with {' and with '.join(mixed)}, so no unbroken run gives the same"
            return replace(final, notes=[*final.notes, note])
        return final
