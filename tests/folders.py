"""Run folders without Ray: with scores that a test dictates, or trained in this process."""

import io

from support import load_dataset, make_trials

from fedrbn_ray import load_results
from fedrbn_ray._data.dataset import Domain
from fedrbn_ray._data.loading import list_data
from fedrbn_ray._data.users import make_users
from fedrbn_ray._federation.client import Client
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import Server
from fedrbn_ray._federation.training import Training
from fedrbn_ray._federation.weights_file import weights_file
from fedrbn_ray._plugins import packed
from fedrbn_ray._records import FinalReport, Placement, RoundReport, Score, UserReport
from fedrbn_ray._records import Tested as Scores
from fedrbn_ray._reports.cells import gather
from fedrbn_ray._reports.provenance import provenance
from fedrbn_ray._reports.run_folder import RunFolder
from fedrbn_ray._reports.tables import print_tables
from fedrbn_ray._settings.resolve import resolve
from fedrbn_ray._settings.spaces import load_space
from fedrbn_ray._terminal import make_console

ABOUT = {"command": "tune", "space": "space", "left_out": []}


def space_of(path, space):
    """By its name, or from its text."""
    if ":" in space:
        (file := path.with_suffix(".yaml")).write_text(space)
        space = str(file)
    return load_space(space)


class Dictated:
    def __init__(
        self,
        path,
        space,
        seeds=1,
        domains=("MNIST", "SVHN"),
        pixels="0" * 64,
        resume=False,
        release="1",
        **flags,
    ):
        self.path, self.domains = path, [Domain(name, range(100), range(50)) for name in domains]
        points = resolve(flags, space=space_of(path, space), seeds=seeds)[1]
        self.trials = make_trials(points, self.domains, 10)
        data = {"fingerprint": pixels, "notes": [], "classes": list("0123456789")}
        about = {"created": "", "packages": {"torch": "", "ray": "", "fedrbn-ray": release}}
        about["data"] = data | {"domains": {name: {"pool": 100} for name in domains}}
        self.folder = RunFolder(path, self.trials, ABOUT | about, resume)

    def finish(self, trial, ra, val=50, device="cpu"):
        """ST users score 10 below `ra`, and each further test-time BN 1 more."""
        tests = {}
        for more, bn in enumerate(trial.test_bns):
            users = [
                UserReport(
                    u.id, u.domain, "AT" if u.at else "ST", 9, 9, ra + more - 10 * (not u.at), 80
                )
                for u in make_users(self.domains, trial.settings)
            ]
            tests[bn] = Scores(Score(val, val), Score(ra + more, 80), users)
        self.folder.on_round(trial, RoundReport(1, 1, {"clean": 2}, Score(val, val)))
        self.folder.on_finish(
            trial, FinalReport(1, tests, None, []), [Placement("", 1, 1, 0, [], device, "", 1)]
        )

    def finish_all(self, ra=lambda settings: 40):
        for trial in self.trials:
            self.finish(trial, ra(trial.settings))
        return self.path

    def evaluated(self):
        """With every finished trial attacked once more."""
        attack = {"attack": "fgsm", "norm": "Linf", "epsilon": 0.1, "steps": 1, "restarts": 1}
        rest = {"test_samples": 9, "worst_ra": 1, "worst_of": "FGSM", "warnings": "", "code": ""}
        results = load_results(self.path).assign(**attack, **rest)
        results.to_csv(self.path / "evaluations.csv", index=False)
        return self.path


def trained(path, space, **flags):
    points = resolve(flags, space=space_of(path, space))[1]
    listing, dataset = list_data(flags["data"]), load_dataset(flags["data"], points[0].image_size)
    trials = make_trials(points, dataset.domains, dataset.num_classes, dataset.labels)
    plugins = packed(name for trial in trials for name in trial.code)
    code = {"code": {name: plugin.digest for name, plugin in plugins.items()}}
    folder = RunFolder(path, trials, ABOUT | code | provenance(listing, dataset, {}))
    for trial in trials:
        recipe = Recipe.of(trial.settings, dataset.num_classes)
        users = make_users(dataset.domains, trial.settings, dataset.labels)
        training = Training(Server(recipe, users, Client(dataset)))
        while not training.finished:
            folder.on_round(trial, training.step())
        weights = weights_file(training.chosen, trial.settings)
        folder.files.write(f"{folder.trial_folders[trial.name]}/model.safetensors", weights)
        folder.on_finish(trial, training.test(trial.test_bns), [])
    return path


def printed(*folders, kind="summary", **options):
    console = make_console(file=io.StringIO(), **options)
    print_tables(console, gather(folders), [kind])
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
