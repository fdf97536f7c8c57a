"""A whole trial: its rounds, the choice of a round on validation data, and the test."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from fedrbn_ray._federation.model_facts import model_notes
from fedrbn_ray._federation.server import Server, State
from fedrbn_ray._methods.making import idle_settings
from fedrbn_ray._records import FinalReport, RoundReport, Score, Tested, UserReport


def _mean(scores: list[Score]) -> Score:
    return Score(fmean(score.ra for score in scores), fmean(score.sa for score in scores))


class Standing(NamedTuple):
    """All that a trial needs in order to go on. It does not depend on when the trial will end."""

    last: State
    last_val: Score | None = None
    # Of the regular validations only. A longer run would not validate this one's last round.
    best: State | None = None
    best_val: Score | None = None

    def with_last_if_better(self) -> "Standing":
        if self.last_val and (not self.best_val or fmean(self.last_val) > fmean(self.best_val)):
            # FedRob's matrices would outweigh all the rest.
            return self._replace(best=replace(self.last, kept={}), best_val=self.last_val)
        return self


class Training:
    def __init__(self, server: Server, standing: Standing | None = None) -> None:
        self._server = server
        self._settings = server.recipe.settings
        self.standing = standing or Standing(server.initial_state())

    @property
    def last(self) -> State:
        return self.standing.last

    @property
    def chosen(self) -> State:
        return self.standing.with_last_if_better().best or replace(self.last, kept={})

    @property
    def finished(self) -> bool:
        return self.last.round >= self._settings.rounds

    def step(self) -> RoundReport:
        start = time.perf_counter()
        state, trained = self._server.run_round(self.last)
        seconds = time.perf_counter() - start

        every, val = self._settings.eval_every, None
        regular = every and state.round % every == 0
        if regular or (every and state.round == self._settings.rounds):
            val = _mean(self._server.evaluate(state, "val"))
        self.standing = self.standing._replace(last=state, last_val=val)
        if regular:
            self.standing = self.standing.with_last_if_better()
        return RoundReport(state.round, seconds, trained.losses, val, trained.epoch_seconds)

    def test(self, test_bns: Sequence[str | None]) -> FinalReport:
        """Tests the chosen round with each BN. None is that of a method without dual BN."""
        state = self.chosen
        tests = {bn: self._test(state, bn or "adv") for bn in test_bns}
        return FinalReport(state.round, tests, self._server.alpha(state), self._notes(state))

    def _test(self, state: State, test_bn: str) -> Tested:
        val = self.standing.with_last_if_better().best_val
        if val and test_bn != "adv":
            val = _mean(self._server.evaluate(state, "val", test_bn))
        scores = self._server.evaluate(state, "test", test_bn)
        users = [
            UserReport(u.id, u.domain, "AT" if u.at else "ST", len(u.train), len(u.test), *score)
            for u, score in zip(self._server.users, scores, strict=True)
        ]
        return Tested(val, _mean(scores), users)

    def _notes(self, state: State) -> list[str]:
        """Where the tested model is not what its settings suggest."""
        server, settings, notes = self._server, self._settings, model_notes(self._server.recipe)
        method = server.recipe.method
        at_users = sum(user.at for user in server.users)
        idle = idle_settings(method, settings, at_users, len(server.users) - at_users)
        calibrates = not idle & {"lambda", "warmup_rounds"} and settings.lambda_ > 0
        if method.dual_bn and not server.sources(state):
            lost = "nothing was transferred, lambda counted as 0 and " if method.propagates else ""
            notes.append(f"no AT user had trained, so {lost}evaluation used the clean BN")
        elif calibrates and state.round <= max(settings.warmup_rounds, 1):
            notes.append("the tested round came before any calibration, so lambda had no effect")
        kept_apart = method.dual_bn and not method.propagates
        if kept_apart and server.sources(state) and (blank := self._blank_adv_bn(state)):
            notes.append(f"{blank} users' adversarial BN was never trained or received")
        if method.local_bn and (untrained := len(server.users) - len(state.trained)):
            notes.append(f"{untrained} users had not trained, and were tested with untrained BN")
        return notes

    def _blank_adv_bn(self, state: State) -> int:
        """A method may have local dual BN, and not propagate."""
        start = self._server.initial_state().local[0]
        names = [name for name in start if name.endswith(".adv_var")]
        blank = (all((state.local[k][n] == start[n]).all() for n in names) for k in state.trained)
        return sum(blank) if names else 0
