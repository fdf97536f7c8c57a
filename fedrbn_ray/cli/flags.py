"""The flags of `train` and `tune`, made from the settings' own types."""

import argparse
import re
import sys
from collections.abc import Container, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from fedrbn_ray.config.files import plain_key
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import flag
from fedrbn_ray.config.schema import OWN, Settings
from fedrbn_ray.utils.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today could be made ambiguous by tomorrow's flag.
        super().__init__(allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes `-1e-3` for a flag and reports a missing value.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        if stray := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            close = get_close_matches(stray[1], self._option_string_actions, n=1, cutoff=0.75)
            message += f"; did you mean {close[0]}?" if close else ""
            if not close and "--method" in self._option_string_actions:
                message += f"; a method's own setting would be --{OWN}{stray[1][2:]}"
        elif message.startswith("unrecognized") and "--name" in self._option_string_actions:
            message += "; a row's words go in quotes, as in --name 'fedrbn lambda=0.5' Ours"
        raise InputError(f"{message} (see --help)")


class _Join(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, f"{earlier},{value}" if earlier else value)


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = Parser(
        prog=f"fedrbn {command}",
        usage="%(prog)s [flags]",
        description=description,
        epilog="A flag beats --config, which beats the space, which beats the preset. "
        "The defaults shown are those of the quick preset. "
        "A method's own settings are given as --method.NAME X.",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a YAML or JSON file of settings"
    )
    about = "list the trials, their MACs and the actors; train, decode and write nothing"
    parser.add_argument("--dry-run", action="store_true", help=about)
    about = "continue or extend the run in --out, if it has one"
    parser.add_argument("--resume", action="store_true", help=about)
    about = "under --resume, count your edited code as the same as what the run has had"
    parser.add_argument("--same-code", action="store_true", help=about)
    add_flags(parser, Launch.model_fields | Settings.model_fields, lists=["reuse", "rerun"])
    return parser


def add_flags(
    parser: argparse.ArgumentParser, fields: Mapping[str, FieldInfo], lists: Container[str] = ()
) -> None:
    """One of `lists` may be repeated, which adds to it."""
    group_for = cache(parser.add_argument_group)  # One for each title.
    for name, field in fields.items():
        name = field.alias or name
        assert isinstance(field.json_schema_extra, dict)
        default = "" if field.default is None else f" (default: {field.default})"
        group_for(str(field.json_schema_extra["group"])).add_argument(
            flag(name),
            action=_Join if name in lists else "store",
            default=argparse.SUPPRESS,
            metavar="X",
            help=f"{field.description}{default}",
        )


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Any `--method.NAME` is taken, since only the method knows its own settings."""
    argv = sys.argv[1:] if argv is None else argv
    for name in {word.partition("=")[0] for word in argv if word.startswith(f"--{OWN}")}:
        parser.add_argument(name, dest=plain_key(name[2:]), default=argparse.SUPPRESS, metavar="X")
    return parser.parse_args(argv)


def given_settings(arguments: argparse.Namespace) -> dict[str, str]:
    names = Launch.names() + Settings.names()
    return {key: v for key, v in vars(arguments).items() if key in names or key.startswith(OWN)}
