"""Attack a finished run again, then print RA, the worst case and RA against epsilon."""

from collections.abc import Sequence

from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.cli.flags import Parser, add_flags
from fedrbn_ray.cli.imports import never_collected
from fedrbn_ray.config.evaluation import Evaluation
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import FLAGS


def _run(argv: Sequence[str] | None = None) -> bool:
    parser = Parser(prog="fedrbn evaluate", usage="%(prog)s RUN [flags]", description=__doc__)
    parser.epilog = "After a stop, the same command goes on where it was."
    parser.add_argument("run", metavar="RUN", help="the --out of a run")
    resources = {name: Launch.model_fields[name] for name in Launch.names("resources")}
    lists = "attack", "epsilon", "trial", "corruption", "severity"
    add_flags(parser, Evaluation.model_fields | resources, lists)
    given = vars(parser.parse_args(argv))
    with never_collected():
        from fedrbn_ray.experiments.evaluate import run_evaluation

    run_evaluation(given.pop("run"), given, FLAGS)
    return True


if __name__ == "__main__":
    run_and_exit(_run)
