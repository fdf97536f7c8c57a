"""A whole trial: its rounds, the choice of a round on validation data, and the one test."""

import time
from statistics import fmean

from fedrbn_ray._federation.server import Server, State
from fedrbn_ray._records import FinalReport, RoundReport, Score, UserReport


def _mean(scores: list[Score]) -> Score:
    return Score(fmean(score.ra for score in scores), fmean(score.sa for score in scores))


class Training:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._settings = server.recipe.settings
        self.last = server.initial_state()
        self.chosen = self.last
        self._chosen_val: Score | None = None

    @property
    def finished(self) -> bool:
        return self.last.round >= self._settings.rounds

    def step(self) -> RoundReport:
        start = time.perf_counter()
        self.last, losses = self._server.run_round(self.last)
        seconds = time.perf_counter() - start

        every, val = self._settings.eval_every, None
        if not every:
            self.chosen = self.last
        elif self.last.round % every == 0 or self.finished:
            val = _mean(self._server.evaluate(self.last, "val"))
            if self._chosen_val is None or fmean(val) > fmean(self._chosen_val):
                self.chosen, self._chosen_val = self.last, val
        return RoundReport(self.last.round, seconds, losses, val)

    def test(self) -> FinalReport:
        state = self.chosen
        scores = self._server.evaluate(state, "test")
        bn = self._server.test_bn(state)
        users = [
            UserReport(u.id, u.domain, "AT" if u.at else "ST", len(u.train), len(u.test), *score)
            for u, score in zip(self._server.users, scores, strict=True)
        ]
        return FinalReport(
            state.round, bn, self._chosen_val, _mean(scores), users, self._notes(state)
        )

    def _notes(self, state: State) -> list[str]:
        """Where the tested model is not what its settings suggest."""
        server, settings, notes = self._server, self._settings, []
        method = server.recipe.method
        calibrates = "lambda" not in method.idle_settings() and settings.lambda_ > 0
        if method.dual_bn and not server.sources(state):
            lost = "nothing was transferred, lambda counted as 0 and " if method.propagates else ""
            notes.append(f"no AT user had trained, so {lost}evaluation used the clean BN")
        elif calibrates and state.round <= max(settings.warmup_rounds, 1):
            notes.append("the tested round is in the warm-up, so lambda had no effect")
        if method.local_bn and (untrained := len(server.users) - len(state.trained)):
            notes.append(f"{untrained} users had not trained, and were tested with untrained BN")
        return notes
