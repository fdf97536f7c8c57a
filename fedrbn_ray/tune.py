"""Sweep a space of settings, then print RA, SA and MACs."""

from collections.abc import Sequence

from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.cli.flags import given_settings, make_parser, parse
from fedrbn_ray.cli.imports import never_collected
from fedrbn_ray.config.request import Request
from fedrbn_ray.config.spaces import builtin_spaces, load_space


def _run(argv: Sequence[str] | None = None) -> bool:
    parser = make_parser("tune", __doc__)
    spaces = ", ".join(builtin_spaces())
    parser.add_argument("--space", required=True, help=f"{spaces}, or a space file (required)")
    about = "repeat every trial with N seeds, counting up from --seed (default: 1)"
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help=about)
    arguments = parse(parser, argv)
    space = load_space(arguments.space)
    request = Request(given_settings(arguments), arguments.config, space, arguments.seeds)
    with never_collected():
        from fedrbn_ray.experiments.run import run_experiment

    how = {name: getattr(arguments, name) for name in ("dry_run", "resume", "same_code")}
    return run_experiment(request, **how).finished


if __name__ == "__main__":
    run_and_exit(_run)
