"""Choosing the AT domains, whatever they are called."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from folders import Dictated, as_format_1, without_figures
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedrbn_ray import api
from fedrbn_ray.config.domain_readings import Readings
from fedrbn_ray.config.domains import from_column, parse_selection, quoted, selected, to_column
from fedrbn_ray.config.request import Request
from fedrbn_ray.config.spaces import builtin_spaces, load_space, parse_space
from fedrbn_ray.reporting.labels import at_place, at_share
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.tables.published import column_of
from fedrbn_ray.utils.errors import InputError

PADDED, COMMAS = ["01", "02", "03"], ["a,b", "a", "b"]
ODD = ["2", "02", "010", "1e3", "1.10", "1.1", "2024-01-01", "no", "null", "all", "each", "0"]
ODD += ["up-to-2", "a,b", "a", "b", " a", "b ", '"a"', "[a]", "it's", "a\nb", "a,", "-x", "a: b"]


def read(domains, flags=None, config=None, space=None):
    request = Request(flags or {}, config, space)
    request.use_data("builtin", domains, None)
    return [each.at_domains for each in request.points]


@pytest.mark.parametrize(
    ("domains", "typed", "expected"),
    [
        (PADDED, "2", 2),
        (PADDED, "01", 1),
        (["a", "b", "c"], "02", 2),
        (PADDED, "02,", ("02",)),
        (PADDED, '"02"', ("02",)),
        (PADDED, "03 , 02", ("02", "03")),
        (PADDED, ["02"], ("02",)),
        (["1", "2", "3"], [3, " 2", ""], ("2", "3")),
        (["2023", "2024"], "2024", ("2024",)),
        (["1.1", "1.10", "1e3"], "1.10,1e3", ("1.10", "1e3")),
        (["1.5", "2.5"], [2.5], ("2.5",)),
        (COMMAS, '"a,b"', ("a,b",)),
        (COMMAS, '"a", "b"', ("a", "b")),
        (["a,b", "c", "d"], "c,a,b", ("a,b", "c")),
        (['"a"', "b", "c"], '"a",b', ('"a"', "b")),
        (["a", " a"], [" a"], (" a",)),
        (["all", "b"], "ALL", "all"),
    ],
)
def test_a_value_with_one_reading(domains, typed, expected):
    assert read(domains, {"at_domains": typed}) == [expected]


@pytest.mark.parametrize(
    ("domains", "typed", "readings"),
    [
        (PADDED, "02", [2, ("02",)]),
        (["1", "2", "3"], 2, ["up-to-2", ("2",)]),
        (["1", "2", "up-to-2"], "2", ["up-to-2", ("2",)]),
        (["1.0", "2.0"], 2.0, [2, ("2.0",)]),
        (["1.1", "1.10"], [1.10], [("1.1",), ("1.10",)]),
        (["all", "b"], "all", ["all", ("all",)]),
        (["each", "b"], "each", ["each", ("each",)]),
        (["a", "b", "up-to-2"], "up-to-2", ["up-to-2", ("up-to-2",)]),
        (COMMAS, "a,b", [("a", "b"), ("a,b",)]),
        ([*COMMAS, "c"], "c,a,b", [("a", "b", "c"), ("a,b", "c")]),
        (["a", " a"], " a", [("a",), (" a",)]),
        (["a", '"a"'], '"a"', [("a",), ('"a"',)]),
    ],
)
def test_two_readings_are_refused_with_a_spelling_of_each(domains, typed, readings):
    with pytest.raises(InputError, match="more than one way") as refusal:
        read(domains, {"at_domains": typed})
    spellings = re.findall(r"(?:; write|, or) (.+?) for ", str(refusal.value))
    for spelling, reading in zip(spellings, readings, strict=True):
        for again in (*shlex.split(spelling), yaml.load(spelling, yaml.BaseLoader)):
            assert read(domains, {"at_domains": again}) == [reading]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("[02]", """unknown domain '[02]' (did you mean '02'?); choose from '"01"', '"02"', a"""),
        ("4", "the data has 3 domains; give a lower count, up-to-4"),
        ("03", "looks like a name, but is no domain's; write 3 for the first 3"),
        ("0", """in double quotes, as in '"0"'"""),
        (False, "in double quotes"),
        (",", "set at_ratio to 0"),
    ],
)
def test_a_value_with_no_reading(typed, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(["01", "02", "a"], {"at_domains": typed})


def test_files_keep_names_as_text_and_a_list_in_a_space_is_an_axis(tmp_path):
    (file := tmp_path / "file.yaml").write_text("at_domains: [02, 010, 1.10, 2024-01-01, no, null]")
    names = ["010", "02", "1.10", "2024-01-01", "no", "null"]
    assert read(ODD, config=file) == [tuple(names)]
    with pytest.raises(InputError, match="at_domains is '02', which can be read"):
        read(ODD, space=load_space(str(file)))
    assert read(ODD, {"at_domains": "no"}, space=load_space(str(file))) == [("no",)] * 6
    file.write_text("""at_domains: [[02], '"010"', [a, b], ["a,b"], null]""")
    expected = [("02",), ("010",), ("a", "b"), ("a,b",), ("null",)]
    assert read(ODD, space=load_space(str(file))) == expected
    with pytest.raises(InputError, match="more than one way"):
        read(PADDED, space=parse_space({"at_domains": {"choice": ["01", "02"]}}, Path("space")))


@pytest.mark.parametrize("domains", [["1", "2", "3"], ["all", "each", "up-to-1", "up-to-3"]])
def test_presets_and_built_in_spaces_mean_no_name(domains):
    for space in (None, *map(load_space, builtin_spaces())):
        assert set(read(domains, space=space)) <= {"all", "each", "up-to-1", "up-to-3"}


@settings(max_examples=200)
@given(
    st.dictionaries(st.sampled_from(ODD) | st.text('a,"\n 2', max_size=3), st.booleans()).filter(
        lambda taken: any(taken.values())
    )
)
@example({"all": True, '"all"': False})
@example({"all": False, '"all"': True})
def test_any_names_come_back_from_a_list_a_manifest_and_the_column(taken):
    domains, names = list(taken), [name for name in taken if taken[name]]
    selection = Readings(domains).only(names)
    assert selected(parse_selection(json.loads(json.dumps(selection))), domains) == names
    assert from_column(to_column(names, domains), domains) == names
    if "" not in names:
        assert selected(Readings(domains).of(quoted(names))[0], domains) == names


def test_the_column_has_quotes_only_where_it_would_be_misread():
    columns = [to_column(names, [*COMMAS, "02", "c,d"]) for names in (["a", "b"], ["02"], ["c,d"])]
    assert columns == ["a,b", "02", "c,d"]


def test_reports_tell_the_domains_apart(tmp_path):
    space = """at_domains: [["a,b"], [a, b], [all], all]"""
    run = Dictated(tmp_path / "run", space, domains=[*COMMAS, "all"], at_ratio=1)
    names = [trial.name.removeprefix("fedrbn_at_domains=") for trial in run.trials]
    assert names == [f"{name}_seed=0" for name in ("+a+b+", "a+b", "+all+", "all")]
    configs = gather([run.finish_all()]).configs
    assert [(at_place(c), at_share(c), column_of(c)) for c in configs] == [
        ('"a,b"', 1, "first"),
        ("a, b", 1, None),
        ("all", 1, None),
        ("every domain", 1, "all"),
    ]


@without_figures()
def test_a_stored_run_resumes_under_a_value_that_a_new_one_refuses(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(256, size=(4, 20, 8, 8, 3), dtype=np.uint8)
    data = {n: (pixels[k], np.arange(20) % 2) for k, n in enumerate(["a", "b", "02", "a,b"])}
    how = {"out": tmp_path / "run", "backend": "local", "image_size": 8, "users_per_domain": 1}
    how |= {"method": "fatavg", "attack_steps": 1, "eval_every": 0}
    with pytest.raises(ValueError, match="more than one way"):
        api.sweep({"at_domains": ["02"]}, data, resume=True, **how)
    first = api.sweep({"at_domains": [2, ["a,b"]]}, data, rounds=1, **how)
    assert first.results["at_domains"].tolist() == ["a,b", '"a,b"']
    assert first.users.query("role == 'AT'")["domain"].tolist() == ["a", "b", "a,b"]

    # As release 0.4 stored it: one spelling for both, and so a number in the second's name.
    as_format_1(tmp_path / "run")
    old, new = "fatavg_seed=0_1", "fatavg_at_domains=+a+b+_seed=0"
    for name, then in {new: old, "fatavg_at_domains=a+b_seed=0": "fatavg_seed=0"}.items():
        (tmp_path / "run/trials" / name).rename(tmp_path / "run/trials" / then)
        for file in (*tmp_path.glob("run/*.csv"), tmp_path / "run/manifest.json"):
            text = file.read_text().replace(name, then)
            file.write_text(text.replace('"""a,b"""', '"a,b"').replace(r"\"a,b\"", "a,b"))
    assert api.load_run(first).results["at_domains"].tolist() == ["a,b", '"a,b"']
    with pytest.raises(ValueError, match="cannot continue"):
        api.sweep({"at_domains": [["02"], ["a,b"]]}, data, rounds=2, resume=True, **how)
    again = api.sweep({"at_domains": ["02", ["a,b"]]}, data, rounds=2, resume=True, **how)
    assert "at_domains '02' is read as the first 2" in capsys.readouterr().out
    assert again.results[["trial", "at_domains", "rounds"]].to_numpy().tolist() == [
        ["fatavg_seed=0", "a,b", 2],
        [old, '"a,b"', 2],
    ]
