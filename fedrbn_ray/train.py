"""Train one federation, then print RA, SA and MACs."""

from collections.abc import Sequence

from fedrbn_ray._cli.exit_status import run_and_exit
from fedrbn_ray._cli.experiment import run_experiment
from fedrbn_ray._cli.flags import given_settings, make_parser
from fedrbn_ray._settings.resolve import resolve

__all__: list[str] = []


def _run(argv: Sequence[str] | None = None) -> bool:
    arguments = make_parser("train", __doc__).parse_args(argv)
    launch, points = resolve(given_settings(arguments), arguments.config)
    return run_experiment(launch, points, None, arguments.dry_run, arguments.resume)


if __name__ == "__main__":
    run_and_exit(_run)
