import io

from support import make_settings

from fedrbn_ray.federated.reports import RoundCost, RoundReport
from fedrbn_ray.reporting.progress import Progress
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.utils.terminal import make_console


def trial(name):
    cost = RoundCost(2 * 10**9, 3 * 10**12, (1,), 32, (1, 1))
    rest = {"effective": {}, "points": (), "users": 4, "at_users": 1, "footprint": None}
    return Trial(name=name, settings=make_settings(), cost=cost, extendable=True, **rest)


def test_progress_is_a_few_plain_lines_with_the_time_left(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    console, trials = make_console(file=io.StringIO()), [trial(name) for name in "abcd"]
    with Progress(console, trials, at_once=2, reached={}) as progress:
        clock[0] = 10
        progress.on_start(trials[0])
        for round_ in range(1, 5):
            clock[0] += 5
            progress.on_round(trials[0], RoundReport(round_, 4, {}, None))
    assert console.file.getvalue().splitlines() == [
        "[0:10] round 0/80, 0/4 trials done",
        "[0:15] round 1/80, 0/4 trials done, about 3:18 left",
        "[0:30] round 4/80, 0/4 trials done, about 3:10 left",
    ]


def test_rounds_that_are_done_already_take_no_time(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    console, trials = make_console(file=io.StringIO()), [trial(name) for name in "abc"]
    with Progress(console, trials, at_once=1, reached={"b": 20, "c": 18}) as progress:
        progress.on_start(trials[0])
        clock[0] = 2
        progress.on_round(trials[0], RoundReport(1, 2, {}, None))
    assert console.file.getvalue().endswith("round 39/60, 0/3 trials done, about 0:42 left\n")


def test_progress_on_a_terminal_redraws_in_place(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    console, only = make_console(file=io.StringIO(), force_terminal=True), trial("x" * 120 + "only")
    with Progress(console, [only], at_once=1, reached={}) as progress:
        progress.on_start(only)
        progress.on_round(only, RoundReport(3, 1, {}, None))
    erase_line = "\x1b[2K"
    assert all(text in console.file.getvalue() for text in (erase_line, "only", "round 3/20"))
