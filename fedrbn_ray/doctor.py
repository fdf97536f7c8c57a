"""Say what this machine or cluster offers, and check that it computes right."""

from collections.abc import Sequence

from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.cli.flags import Parser, add_flags
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import FLAGS, Layer, validate


def _run(argv: Sequence[str] | None = None) -> bool:
    parser = Parser(prog="fedrbn doctor", usage="%(prog)s [flags]", description=__doc__)
    parser.epilog = "Its output is what a bug report needs. The status is 1 if a check fails."
    add_flags(parser, {name: Launch.model_fields[name] for name in ("backend", "address")})
    launch = validate(Launch, [Layer(vars(parser.parse_args(argv)), FLAGS)])
    from fedrbn_ray.experiments.doctor import examine  # Late, for a quick --help.

    return examine(launch)


if __name__ == "__main__":
    run_and_exit(_run)
