"""A user's code does what it says, and two versions of it never meet in one trial or one mean."""

import copy
import importlib
import sys

import pytest
from folders import without_figures
from processes import succeed
from support import make_settings, make_trials

from fedrbn_ray import api
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.utils import plugins

BRIEF = {"backend": "local", "rounds": 1, "attack_steps": 1, "users_per_domain": 2, "image_size": 8}


class Doubles(api.Method):
    def at_loss(self, step):
        return 2 * super().at_loss(step)

    def st_loss(self, step):
        assert copy.copy(self.settings).lr == copy.deepcopy(self.settings).model_dump()["lr"]
        return 2 * super().st_loss(step)


class Dumps(api.Method):
    def st_loss(self, step):
        return (1 + self.settings.model_dump()["lambda"]) * super().st_loss(step)


class Declares(Dumps):
    reads = ("lambda",)


def test_a_hook_may_call_its_default_and_copy_the_settings(digits, tmp_path):
    for name, method, lr in (("own", Doubles, 0.125), ("ours", "fatavg", 0.25)):
        api.train(digits, method=method, at_loss="trades", lr=lr, out=tmp_path / name, **BRIEF)
    own, ours = (api.load_run(tmp_path / name).model(0).state_dict() for name in ("own", "ours"))
    assert all(own[name].allclose(ours[name], atol=1e-4) for name in ours)


@without_figures()
def test_a_setting_is_either_swept_or_out_of_reach(digits, tmp_path):
    with pytest.raises(RuntimeError, match="lambda"):
        api.sweep({"lambda": [0, 1]}, digits, method=Dumps, out=tmp_path / "a", **BRIEF)
    run = api.sweep({"lambda": [0, 1]}, digits, method=Declares, out=tmp_path / "b", **BRIEF)
    assert run.rounds["clean_loss"].nunique() == 2


FILES = {
    "versioned": """
import functools
from fedrbn_ray.api import Method
class Loss:
    def __call__(self, loss): return 11 * loss
LOSS = Loss()
@functools.cache
def helper(): return 12
class Mine(Method):  # A comment.
    @functools.cached_property
    def _scale(self): return 13
    def st_loss(self, step):
        from late_package import late
        return LOSS(super().st_loss(step)) * helper() * self._scale * late.SCALE / 1e5
""",
    "late_package/__init__": "",
    "late_package/late": "from .deeper import SCALE",
    "late_package/deeper": "SCALE = 14",
}


def write(folder, old="", new=""):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(text.replace(old, new))
    return f"{folder}/versioned.py:Mine"


@pytest.mark.parametrize("old", ["11", "12", "13", "14", "A comment"])
def test_every_edit_but_a_comments_changes_the_digest(old, tmp_path):
    digests = set()
    for new in (old, "999"):
        with plugins.files_read_anew():
            digests.add(plugins.plugin(write(tmp_path, old, new)).digest)
        del sys.modules["versioned"]
    assert len(digests) == 1 + old.isdecimal()


@pytest.mark.parametrize(("old", "new"), [("", ""), ("8", "9"), ("*", "+"), ("True", "False")])
def test_code_without_a_file_has_a_digest_too(old, new):
    cell, digests = "WIDTH = 8\nclass Mine:\n on = True\n def f(self): return 2 * WIDTH", set()
    for source in (cell, cell.replace(old, new)):
        exec(source, names := {"__name__": "no_file"})
        plugins.give("no_file:Mine", names["Mine"])
        digests.add(plugins.plugin("no_file:Mine").digest)
    plugins.forget("no_file:Mine")
    assert len(digests) == 1 + (old != new)


@without_figures()
def test_two_versions_meet_only_if_their_user_says_so(digits, tmp_path):
    def sweep(**more):
        api.sweep({"method": [method, "fatavg"]}, digits, out=out, resume=True, **BRIEF | more)
        return seeds(gather([out]))

    def seeds(results):
        return sorted((c.settings["method"], len(c.finished)) for c in results.configs)

    method, out = write(tmp_path), tmp_path / "run"
    sweep()
    write(tmp_path, "11", "222")
    with pytest.raises(ValueError, match=r"has changed; pass --rerun Mine_seed=0, or --same-code"):
        sweep(rounds=2)
    assert sweep(seeds=2) == [("fatavg", 2), ("versioned.py:Mine", 1), ("versioned.py:Mine", 1)]
    together = [("fatavg", 2), ("versioned.py:Mine", 2)]
    assert seeds(gather([out], same_code=True)) == together
    assert sweep(seeds=2, same_code=True) == together == sweep(seeds=2, rounds=2)
    del sys.modules["versioned"]


class Looks(api.Method):
    whole: bool = True

    def start_user_round(self, user_round):
        for step in user_round.batches():
            step.f(step.x, "clean", "eval")
            if not self.whole:
                break


@pytest.mark.parametrize(("whole", "images"), [(True, 85), (False, 32)])
def test_a_pass_once_a_round_is_planned_once(whole, images):
    def macs(**values):
        settings = make_settings(local_epochs=5, users_per_domain=1, at_ratio=0, **values)
        return make_trials([settings], [Domain("a", range(100), range(50))], 10)[0].macs

    more = macs(method=f"{__file__}:Looks", **{"method.whole": whole}) - macs(method="fatavg")
    assert more == pytest.approx(images * 536_576, rel=1e-4)


def test_the_digest_is_of_what_runs(tmp_path, monkeypatch):
    """A module may be edited and not reloaded, and a global may be set from outside."""

    def digest():
        plugins.give("not_reloaded:part", module.part)
        return plugins.plugin("not_reloaded:part").digest

    source = "import torch\nK, W = 1, torch.ones(2)\ndef part(): return {} * K * W"
    (file := tmp_path / "not_reloaded.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("not_reloaded")
    digests = [digest()]
    file.write_text(source.format(22))
    digests += [digest(), importlib.reload(module) and digest()]
    module.K = 2
    digests.append(digest())
    module.W = 2 * module.W
    digests.append(digest())
    module.W = module.W.clone()
    assert len(set(digests)) == 5 and digest() == digests[-1]
    plugins.forget("not_reloaded:part")
    del sys.modules["not_reloaded"]


def test_a_move_or_a_line_of_comment_changes_no_digest(tmp_path):
    digests = set()
    for name, start in (("here", ""), ("there", "# More.\n")):
        (tmp_path / name).mkdir()
        reference = write(tmp_path / name, "import functools", f"{start}import functools")
        program = (
            f"from fedrbn_ray.utils.plugins import plugin; print(plugin({reference!r}).digest)"
        )
        digests.add(succeed([sys.executable, "-c", program]).stdout)
    assert len(digests) == 1
