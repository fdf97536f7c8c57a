"""One trial on any back end, from its checkpoint to its weights."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from fedrbn_ray.backends.failures import TrialError
from fedrbn_ray.backends.warm_up import LastWarmUp, WarmUp, can_share
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import divide
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.federated.messages import Executor
from fedrbn_ray.federated.reports import BROKEN, DESTROYED, POISONED, FinalReport, RoundReport
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.runs.checkpoints import Checkpoints, release
from fedrbn_ray.runs.layout import LAST, MODEL, RESULT
from fedrbn_ray.runs.records import Finished, Observer, Placement, Trial
from fedrbn_ray.runs.result import file_digest, weights_digest
from fedrbn_ray.runs.store import Store
from fedrbn_ray.runs.weights import write_weights
from fedrbn_ray.runs.writer import RunWriter
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.paths import ShortPaths


@dataclass(frozen=True)
class RunContext:
    """Where the trials of a run keep their files."""

    store: Store
    folders: dict[str, str]
    fingerprint: str
    reached: dict[str, int]  # The last round that each trial has on record.
    tested: dict[str, int]  # The rounds of each result that there is already.

    @classmethod
    def of(cls, folder: RunWriter) -> "RunContext":
        folders = {name: entry["folder"] for name, entry in folder.entries.items()}
        tested = {name: result.settings["rounds"] for name, result in folder.results.items()}
        return cls(folder.files.store, folders, folder.fingerprint, folder.reached, tested)


Event = str | RoundReport | Finished | TrialError  # The first is a notice.


def tell(observers: list[Observer], trial: Trial, event: Event, actors: list[Placement]) -> None:
    for observer in observers:
        if isinstance(event, str):
            observer.on_notice(trial, event)
        elif isinstance(event, RoundReport):
            observer.on_round(trial, event)
        elif isinstance(event, Finished):
            observer.on_finish(trial, event, actors)
        else:
            observer.on_failure(trial, event.cause, event.traceback)


class PlacedExecutor(Executor, Protocol):
    def placements(self) -> list[Placement]: ...


class TrialRunner:
    def __init__(
        self,
        trial: Trial,
        context: RunContext,
        dataset: Dataset,
        clients: PlacedExecutor,
        notify: Callable[[str], None],
        warm_ups: LastWarmUp,
    ) -> None:
        self._trial, self._clients, settings = trial, clients, trial.settings
        self._store, self._folder = context.store, context.folders[trial.name]
        own = trial.code
        self._release = release()
        short = ShortPaths(own)
        self._code = "".join(f", {short(name)} at {plugins.plugin(name).digest}" for name in own)
        self._checkpoints = Checkpoints(
            self._store,
            self._folder,
            settings,
            context.fingerprint,
            context.tested.get(trial.name, 0),
        )
        if checkpoint := self._checkpoints.load(notify):
            notify(f"continued from round {checkpoint.last.round}")
        self._warm_ups, listed = warm_ups, context.reached.get(trial.name, 0)
        if not checkpoint and (taken := warm_ups.of(trial)):
            checkpoint, self._checkpoints.reports, listed = taken.checkpoint, [*taken.reports], 0
            self._checkpoints.trained_with = set(taken.trained_with)
            notify(f"took rounds 1 to {checkpoint.last.round} from {taken.trial.name}")
        # Only a run's last round is validated out of turn, and this run may be longer.
        if (reports := self._checkpoints.reports) and reports[-1].round < settings.rounds:
            regular = reports[-1].round % (settings.eval_every or 1) == 0
            reports[-1] = reports[-1] if regular else replace(reports[-1], val=None, val_metrics={})
        self._unlisted = deque(report for report in reports if report.round > listed)
        spec = TrialSpec.of(settings, dataset.num_classes, quirks=trial.quirks)
        if checkpoint:
            spec = spec.for_stored((checkpoint.last.shared | checkpoint.last.local[0]).keys())
        users, unseen = divide(dataset.domains, settings, dataset.labels, trial.partition)
        costs = trial.cost.image_costs
        self._training = Trainer(spec, users, clients, costs, trial.start, unseen, checkpoint)

    def advance(self) -> RoundReport | Finished:
        """Runs a round, or after the last one the test."""
        if self._unlisted:
            return self._unlisted.popleft()
        training = self._training
        # Only now, when the round before has been passed on, which may have ended the trial.
        self._checkpoints.save(training.checkpoint, final=training.finished)
        if training.finished:
            return self._finish()
        report = training.step()
        self._checkpoints.trained_with |= {
            f"{self._release}{each.device_name} with {each.threads} thread(s){self._code}"
            for each in self._clients.placements()
        }
        self._checkpoints.reports.append(report)
        self._keep_warm_up(report)
        return report

    def _keep_warm_up(self, report: RoundReport) -> None:
        rounds = self._trial.settings.warmup_rounds if can_share(self._trial) else 0
        reports = self._checkpoints.reports
        if report.round == rounds == len(reports):  # An older checkpoint lacks them.
            ended = self._training.checkpoint, set(self._checkpoints.trained_with)
            self._warm_ups.kept = WarmUp(self._trial, [*reports], *ended)

    def _finish(self) -> Finished:
        last, chosen = self._training.final_states()
        final = self._with_notes(final_test(self._training, self._trial.test_bns, chosen))
        store, folder, files = self._store, self._folder, {}
        with store.writing(f"{folder}/{LAST}") as one, store.writing(f"{folder}/{MODEL}") as other:
            for name, path, state in ((LAST, one, last), (MODEL, other, chosen)):
                write_weights(path, state, self._trial.settings)
                files[name] = file_digest(content := path.read_bytes())
            weights = weights_digest(content)  # Of the tested model, which came last.
            # An earlier result has stood until now, and must not stand beside these weights.
            store.delete(f"{folder}/{RESULT}")
        return Finished(**vars(final), weights=weights, files=files)

    def _with_notes(self, final: FinalReport) -> FinalReport:
        logs, notes = [report.logged for report in self._checkpoints.reports], [*final.notes]
        if broken := sum(log.get(BROKEN, 0) for log in logs):
            notes += [f"{broken:.0f} update(s) were huge or not finite, and left to the aggregator"]
        if lost := [round_ for round_, log in enumerate(logs, 1) if DESTROYED in log]:
            notes += [f"training diverged under poisoning in round {lost[0]}"]
        acted = any(log.get(POISONED) for log in logs[: final.round])
        if self._trial.settings.poisons(final.round) and not acted:
            notes += ["no malicious user had changed a batch, an update or a statistic for others"]
        mixed = sorted(self._checkpoints.trained_with)
        # The result will name what tested it, which may have trained no round at all.
        ours = (each.startswith(self._release) and each.endswith(self._code) for each in mixed)
        if len(mixed) > 1 or not all(ours):
            note = f"it trained with {' and with '.join(mixed)}, so no unbroken run gives the same"
            notes.append(note)
        return replace(final, notes=notes)
