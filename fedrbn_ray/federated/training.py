"""A whole trial: its rounds, the choice of a round on validation data, and the test."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite, nan
from statistics import fmean
from typing import NamedTuple

from fedrbn_ray.federated.balance import balanced_scores
from fedrbn_ray.federated.cost import ROLES, counted_macs
from fedrbn_ray.federated.federation import Federation
from fedrbn_ray.federated.model_checks import forward_macs
from fedrbn_ray.federated.reports import (
    FinalReport,
    Outcome,
    RoundReport,
    Score,
    Tested,
    UserReport,
    percent,
)
from fedrbn_ray.federated.state import State
from fedrbn_ray.methods.registry import ignored_settings, overrides
from fedrbn_ray.utils.plugins import is_reference


def _mean(scores: list[Score]) -> Score:
    return Score(fmean(score.ra for score in scores), fmean(score.sa for score in scores))


def _mean_metrics(outcomes: Sequence[Outcome], prefix: str = "") -> dict[str, float]:
    """Over the users who have a value, which one with a single class may not."""
    names = outcomes[0].metrics if outcomes else {}
    values = {
        name: [*filter(isfinite, (each.metrics[name] for each in outcomes))] for name in names
    }
    return {prefix + name: fmean(each) if each else nan for name, each in values.items()}


class Checkpoint(NamedTuple):
    """All that a trial needs in order to go on. It does not depend on when the trial will end."""

    last: State
    last_val: Score | None = None
    # Of the regular validations only. A longer run would not validate this one's last round.
    best: State | None = None
    best_val: Score | None = None

    def with_last_if_better(self) -> "Checkpoint":
        if self.last_val and (not self.best_val or fmean(self.last_val) > fmean(self.best_val)):
            return self._replace(best=self.last.model(), best_val=self.last_val)
        return self


class Training:
    def __init__(self, federation: Federation, checkpoint: Checkpoint | None = None) -> None:
        self._federation = federation
        self._settings = federation.spec.settings
        self.checkpoint = checkpoint or Checkpoint(federation.initial_state())

    @property
    def last(self) -> State:
        return self.checkpoint.last

    @property
    def chosen(self) -> State:
        return self.checkpoint.with_last_if_better().best or self.last.model()

    @property
    def finished(self) -> bool:
        return self.last.round >= self._settings.rounds

    def step(self) -> RoundReport:
        state, report = self._federation.run_round(self.last)
        every, val = self._settings.eval_every, None
        regular = every and state.round % every == 0
        if regular or (every and state.round == self._settings.rounds):
            outcomes = self._federation.outcomes(state.model(), "val", "adv")
            val = _mean([each.score for each in outcomes])
            report = replace(report, val_metrics=_mean_metrics(outcomes, "val_"))
        self.checkpoint = self.checkpoint._replace(last=state, last_val=val)
        if regular:
            self.checkpoint = self.checkpoint.with_last_if_better()
        return replace(report, val=val)

    def final_states(self) -> tuple[State, State]:
        """The last round and the chosen one, once the unseen users have joined."""
        last, chosen = self._federation.with_unseen(self.last), self.chosen
        if chosen.round == last.round and not last.average:
            return last, last.model()
        return last, self._federation.with_unseen(chosen)

    def test(self, test_bns: Sequence[str | None], joined: State | None = None) -> FinalReport:
        """Tests the chosen round with each BN. None is that of a method without dual BN."""
        state = self.chosen
        joined = joined or self._federation.with_unseen(state)
        tests = {bn: self._test(joined, bn or "adv") for bn in test_bns}
        alpha, notes, macs = self._federation.alpha(state), self._notes(state), self._counted_macs()
        notes += sorted(
            {n for test in tests.values() for each in test.outcomes for n in each.notes}
        )
        if is_reference(self._settings.method) and not macs:
            notes.append("too few rounds followed the warm-up, so its MACs are only an estimate")
        return FinalReport(state.round, tests, alpha, notes, macs)

    def _counted_macs(self) -> tuple[int, int] | None:
        """A built-in method's passes never vary, so the plan has its cost."""
        spec, users = self._federation.spec, self._federation.users
        if not is_reference(self._settings.method):
            return None
        forward = forward_macs(spec.network(), self._settings.image_size)
        at_random = not overrides(spec.method, "select_users")
        return counted_macs(self.last.work, self._settings, users, forward, at_random)

    def _test(self, state: State, test_bn: str) -> Tested:
        val = self.checkpoint.with_last_if_better().best_val
        if val and test_bn != "adv":
            val = _mean(self._federation.evaluate(state, "val", test_bn))
        outcomes = self._federation.outcomes(state, "test", test_bn)
        scores, seen, users = [each.score for each in outcomes], self._federation.users, []
        worst = [percent(each.worst) for each in outcomes if each.worst is not None]
        for user, score in zip([*seen, *self._federation.unseen], scores, strict=True):
            role = "unseen" if user.id >= len(seen) else "AT" if user.at else "ST"
            who = user.id, user.domain, role, len(user.train), len(user.test)
            kept = sum(array.nbytes for array in self.last.kept.get(user.id, {}).values())
            steps = user.attack_steps(self._settings)
            users.append(UserReport(*who, *score, steps, kept, worst[user.id]))
        others, unseen = {"worst_ra": fmean(worst[: len(seen)])}, None
        others |= balanced_scores(seen, outcomes) | _mean_metrics(outcomes[: len(seen)])
        others |= _mean_metrics(outcomes[len(seen) :], "unseen_")
        if self._federation.unseen:
            others["unseen_worst_ra"] = fmean(worst[len(seen) :])
            unseen = _mean(scores[len(seen) :])
        return Tested(val, _mean(scores[: len(seen)]), users, unseen, outcomes, others)

    def _notes(self, state: State) -> list[str]:
        """Where the tested model is not what its settings suggest."""
        federation, settings = self._federation, self._settings
        method, own = federation.spec.method, is_reference(settings.method)
        notes, sources = [], state.sources(federation.users)
        at_users = sum(user.at for user in federation.users)
        ignored = ignored_settings(method, settings, at_users, len(federation.users) - at_users)
        calibrates = not ignored & {"lambda", "warmup_rounds"} and settings.lambda_ > 0
        if method.dual_bn and not sources:
            lost = "nothing was transferred, lambda counted as 0 and " if method.propagates else ""
            notes.append(f"no AT user had trained, so {lost}evaluation used the clean BN")
        elif calibrates and state.round <= max(settings.warmup_rounds, 1):
            notes.append("the tested round came before any calibration, so lambda had no effect")
        if own and method.dual_bn and sources and (blank := self._blank_adv_bn(state)):
            notes.append(f"{blank} users' adversarial BN was never trained or received")
        if method.local_bn and (untrained := len(federation.users) - len(state.trained)):
            notes.append(f"{untrained} users had not trained, and were tested with untrained BN")
        for role in ROLES if own else ():
            if self.last.work[f"{role}.images"] and not self.last.work[f"{role}.backward"]:
                notes.append(f"after the warm-up, no {role.upper()} user's logits got a gradient")
        return notes

    def _blank_adv_bn(self, state: State) -> int:
        """A method may neither train nor propagate it."""
        initial = self._federation.initial_state()
        names = [name for name in initial.shared | initial.local[0] if name.endswith(".adv_var")]
        blank = (
            all(((state.shared | state.local[k])[n] == start[n]).all() for n in names)
            for k in state.trained
            for start in [initial.shared | initial.local[k]]
        )
        return sum(blank) if names else 0
