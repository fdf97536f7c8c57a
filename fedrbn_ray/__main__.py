"""`fedrbn COMMAND`, which is the same as `python -m fedrbn_ray.COMMAND`."""

import sys

from fedrbn_ray import data, doctor, evaluate, export, report, train, tune
from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.utils.errors import InputError, unknown

_MODULES = (tune, train, evaluate, report, export, data, doctor)
_COMMANDS = {module.__name__.removeprefix("fedrbn_ray."): module for module in _MODULES}


def _run() -> bool:
    command, *argv = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print("usage: fedrbn COMMAND [flags]\n")
        for name, module in _COMMANDS.items():
            print(f"  {name:10}{module.__doc__}")
        print("\nfedrbn COMMAND --help lists a command's flags.")
        return True
    if command not in _COMMANDS:
        raise InputError(unknown("command", command, _COMMANDS))
    return bool(_COMMANDS[command]._run(argv))


def _main() -> None:
    run_and_exit(_run)


if __name__ == "__main__":
    _main()
