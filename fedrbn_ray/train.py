"""Train one federation, then print RA, SA and MACs."""

from collections.abc import Sequence

from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.cli.flags import given_settings, make_parser, parse
from fedrbn_ray.cli.imports import never_collected
from fedrbn_ray.config.request import Request


def _run(argv: Sequence[str] | None = None) -> bool:
    arguments = parse(make_parser("train", __doc__), argv)
    request = Request(given_settings(arguments), arguments.config)
    with never_collected():
        from fedrbn_ray.experiments.run import run_experiment

    how = {name: getattr(arguments, name) for name in ("dry_run", "resume", "same_code")}
    return run_experiment(request, **how).finished


if __name__ == "__main__":
    run_and_exit(_run)
