"""From a model's jobs to its users' tasks. Users who must get the same result share one."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedrbn_ray.config.values import limit
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import digest, divide, stand_ins
from fedrbn_ray.evaluation.stored_model import StoredModel
from fedrbn_ray.evaluation.transfer import Source
from fedrbn_ray.federated.tasks import AttackTask
from fedrbn_ray.runs.jobs import Job
from fedrbn_ray.utils.grouping import grouped


def tasks_left(
    jobs: Sequence[Job],
    model: StoredModel,
    source: Source,
    dataset: Dataset,
    own: Mapping[str, str],
) -> list[tuple[AttackTask, list[int]]]:
    """Each with the users whom it stands for. The jobs get their warnings and chance level."""
    seen, unseen = divide(dataset.domains, model.spec.settings, dataset.labels)
    users, made_on = [*seen, *unseen], source.model or model
    first, tasks = stand_ins(users, model.local), []
    for job in jobs:
        rows = [user.test[: limit(job.samples, len(user.test))] for user in users]
        labels = dataset.labels[np.concatenate(rows[: len(seen)])]
        job.chance = 100 * int(np.bincount(labels).max()) / len(labels)
        job.warnings.update(model.warnings)
        theirs = {}
        if job.attack.source:
            theirs = {u.id: made_on.local[source.user(u.id, len(users))] for u in users}
            if source.model:
                job.warnings.update(f"in the source, {text}" for text in made_on.warnings)
            elif len({*map(digest, model.local.values())}) == 1:
                job.warnings.add("all users have one model, so this transfer is a white-box attack")
        keys = [(first[user.id], digest(theirs.get(user.id, {}))) for user in users]
        for alike in grouped(range(len(users)), keys.__getitem__):
            if (k := alike[0]) not in job.attacked:
                held = rows[k], model.local[k], model.bn
                other = (theirs[k], made_on.bn) if theirs else None
                task = AttackTask(k, *held, job.key, job.attack, other, own.get(job.attack.kind))
                tasks.append((task, alike))
    return tasks
