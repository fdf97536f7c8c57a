"""Attack a finished run again, then print RA, the worst case and RA against epsilon."""

from collections.abc import Sequence
from typing import Any

from fedrbn_ray._cli.exit_status import run_and_exit
from fedrbn_ray._cli.flags import Parser, add_flags
from fedrbn_ray._settings.attacks import Evaluation
from fedrbn_ray._settings.layers import FLAGS, Layer, validate
from fedrbn_ray._settings.schema import Launch

__all__: list[str] = []

_RESOURCES = Launch.names("resources")


def _run(argv: Sequence[str] | None = None) -> bool:
    parser = Parser(
        prog="fedrbn evaluate",
        usage="%(prog)s RUN [flags]",
        description=__doc__,
        epilog="After a stop, the same command goes on where it was.",
    )
    parser.add_argument("run", metavar="RUN", help="the --out of a run")
    fields = Evaluation.model_fields | {name: Launch.model_fields[name] for name in _RESOURCES}
    add_flags(parser, fields, lists=("attack", "epsilon", "trial"))
    given = vars(parser.parse_args(argv))
    _evaluate(given.pop("run"), given, FLAGS)
    return True


def _evaluate(where: str, given: dict[str, Any], source: str) -> None:
    asked = validate(Evaluation, [Layer(given, source)], without=_RESOURCES)
    launch = validate(Launch, [Layer(given, source)], without=Evaluation.names())

    from fedrbn_ray._evaluation.stored_run import StoredRun

    run = StoredRun(where)
    run.finished(asked.trial)

    from fedrbn_ray._cli.evaluation import run_evaluation

    run_evaluation(run, asked, launch)


if __name__ == "__main__":
    run_and_exit(_run)
