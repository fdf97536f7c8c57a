"""The manual against the code: its commands, its reference, and the names that it mentions."""

import ast
import re
import shlex
import sys
import tomllib
from functools import reduce
from pathlib import Path
from string import Template

import pandas as pd
import pytest
import yaml
from processes import succeed
from support import ROOT

from fedrbn_ray.__main__ import _COMMANDS
from fedrbn_ray.cli.flags import Parser, given_settings
from fedrbn_ray.config.evaluation import Evaluation
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import FLAGS, Layer, validate
from fedrbn_ray.config.request import Request
from fedrbn_ray.config.spaces import builtin_spaces, load_space
from fedrbn_ray.utils.errors import InputError
from tools import reference

PAGES = {
    str(file.relative_to(ROOT)): file.read_text(encoding="utf-8")
    for file in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
}
PAGES["commands.sh"] = f"```sh\n{(ROOT / 'results/commands.sh').read_text(encoding='utf-8')}```"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# Not `fedrbn lambda=0.5`, which chooses rows of a table.
CALL = re.compile(r"(?:(?:\w+=\S+ |uv run )*fedrbn |python .*?fedrbn_ray\.)(\w+ .*)")


def blocks(text, language):
    return [code for kind, code in FENCE.findall(text) if kind == language]


def write_files(text, folder):
    """A block that starts with a comment such as `# mine.py` is that file."""
    for _, code in FENCE.findall(text):
        if named := re.match(r"# ([\w-]+\.(?:py|yaml))\n", code):
            (folder / named[1]).write_text(code, encoding="utf-8")


def commands(text):
    """The arguments of each command, in a block or in the text, with shell variables filled in."""
    lines = "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"`((?:fedrbn|python -m fedrbn_ray\.)[^`]*)`", FENCE.sub("", text))
    variables = {}
    for line in lines:
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and re.match(r"\w+=", words[0]):
            variables.update([words[0].split("=", 1)])
        elif loop := re.match(r"\s*for (\w+) in ([^\s;]+)", line):
            variables[loop[1]] = loop[2]
        elif called := CALL.match(shlex.join(words)):
            argv = shlex.split(called[1])
            # A command's bare name is a mention, not an example.
            if len(argv) > 1 + (argv[0] == "data") and argv[0] != "COMMAND":
                yield argv


class ParsedError(Exception):
    pass


def check(argv, monkeypatch):
    """Takes a command as far as it can go without its data."""
    parse_args = Parser.parse_args

    def stop(parser, arguments):
        raise ParsedError(parse_args(parser, arguments))

    with monkeypatch.context() as patch, pytest.raises(ParsedError) as stopped:
        patch.setattr(Parser, "parse_args", stop)
        _COMMANDS[argv[0]]._run(argv[1:])
    (parsed,) = stopped.value.args
    if argv[0] in ("train", "tune"):
        name = getattr(parsed, "space", "")
        # Any other file stands for one of the reader's own.
        assert name in ("", *builtin_spaces()) or name.endswith(".yaml")
        assert Path(name).exists() or not name.startswith("results/")
        known = name in builtin_spaces() or Path(name).is_file()
        space = load_space(name) if known else None
        Request(given_settings(parsed), parsed.config, space, getattr(parsed, "seeds", 1))
    elif argv[0] == "evaluate":
        validate(Evaluation, [Layer(vars(parsed), FLAGS)], without={"run", *Launch.names()})


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    write_files("".join(PAGES.values()), tmp_path)
    (tmp_path / "results").symlink_to(ROOT / "results")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_every_command_is_accepted(page, readers_folder, monkeypatch):
    for argv in commands(PAGES[page]):
        try:
            check(argv, monkeypatch)
        except InputError as error:
            pytest.fail(f"fedrbn {shlex.join(argv)}: {error}")


@pytest.mark.parametrize(
    "text",
    [
        "`fedrbn train --lamda 1`",
        "```sh\nsize='--rounds 0'\nfedrbn tune --space lambda \\\n  $size  # A comment.\n```",
        "```sh\npython -m fedrbn_ray.evaluate run --attack fgsm --steps 3\n```",
    ],
)
def test_a_wrong_command_would_be_noticed(text, monkeypatch):
    (argv,) = commands(text)
    with pytest.raises(InputError):
        check(argv, monkeypatch)


def test_the_spaces_have_as_many_trials_as_their_page_says(readers_folder):
    for file, trials in {"my-space.yaml": 4, "two-grids.yaml": 8}.items():
        assert len(Request({}, None, load_space(file)).points) == trials


def test_the_reference_is_up_to_date():
    pages = reference.pages()
    assert set(reference.FOLDER.iterdir()) == set(pages)
    stale = [file.name for file, text in pages.items() if file.read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`, and commit what it changes"


def test_every_flag_that_a_page_names_exists():
    known = set(re.findall(r"--[a-z][a-z-]*", PAGES["docs/reference/commands.md"]))
    for page, text in PAGES.items():
        named = re.findall(r"`(--[a-z][a-z-]*[a-z])[` ]", FENCE.sub("", text))
        assert set(named) <= known, page


def test_the_methods_page_names_code_that_exists():
    def member(node, name):
        return {getattr(each, "name", None): each for each in node.body}[name]

    links = re.findall(r"\[`([\w.]+)`\]\(\.\./([\w/]+\.py)\)", PAGES["docs/method.md"])
    assert links
    for name, file in links:
        reduce(member, name.split("."), ast.parse((ROOT / file).read_text(encoding="utf-8")))


def test_the_citation_has_this_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert (citation["title"], citation["version"]) == (project["name"], project["version"])


def words(text):
    """Without the scores, which another CPU rounds differently, or the marks of the best."""
    return re.sub(r"[-+*]?\d+\.\d+(?![\de])|─|\\textbf|[{}*]", " ", text).split()


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    page = PAGES["docs/tutorial.md"]
    write_files(page, tmp_path)
    install, *steps = blocks(page, "sh")
    assert "pip install ." in install  # `make wheel` tests that.
    printed = ""
    for line in "".join(steps).splitlines():
        program, *arguments = shlex.split(line)
        if program == "fedrbn":
            program = Path(sys.executable).with_name(program)
        printed += succeed([program, *arguments], tmp_path).stdout

    lines = [words(line) for line in printed.splitlines()]
    for line in "".join(blocks(page, "text") + blocks(page, "latex")).splitlines():
        assert words(line) in lines or line.startswith("Actors:"), line
    lead = pd.read_csv(tmp_path / "runs/compare/report/comparisons.csv").set_index("measure")
    assert lead["difference"]["RA"] > 0 > lead["difference"]["SA"]
    for name in ("report/comparisons.tex", "report/setup.tex", "report.html"):
        assert (tmp_path / "runs/compare" / name).exists()
