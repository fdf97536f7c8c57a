"""The files and columns of a run folder, whose format docs/run-folder.md describes."""

import re

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.federated.reports import UserReport

FORMAT_VERSION = 1
MANIFEST, RESULTS, ROUNDS, USERS = "manifest.json", "results.csv", "rounds.csv", "users.csv"
LOG, TRIALS, CHECKPOINTS, TENSORBOARD = "ray.log", "trials", "checkpoints", "tensorboard"
CHECKPOINT = re.compile(r"round-(\d+)\.safetensors")
ALPHA, REPORT, REPORT_FILES = "alpha.csv", "report.html", "report"
OUTCOMES = "outcomes.npz"
EVALUATIONS, EVALUATION_FILES = "evaluations.csv", "evaluations"
EVALUATED_IMAGES = f"{EVALUATION_FILES}/images"
EVALUATION_DETAILS = [f"{EVALUATION_FILES}/{n}" for n in ("users.csv", "checks.csv", "epsilon.png")]
EVALUATION_USERS, EVALUATION_CHECKS, EVALUATION_FIGURE = EVALUATION_DETAILS
OURS = [MANIFEST, RESULTS, ROUNDS, USERS, LOG, TRIALS, CHECKPOINTS, ALPHA, REPORT, REPORT_FILES]
WEIGHTS = ["model.safetensors", "last.safetensors"]
OURS += [*WEIGHTS, OUTCOMES, EVALUATIONS, EVALUATION_FILES]

# The settings that name a file, and where a trial's entry in the manifest has its digest.
FILE_DIGESTS = {"init_from": "init_digest", "partition": "partition_digest"}

KEY = ["trial", "method", "lambda", "seed"]
# Format 1 began with these. Any other setting follows them by itself.
_RESULTS = """ra sa val_ra val_sa macs paper_macs users at_users tested_round temperature weights
    test_bn warmup_rounds clip_norm prox_mu fedrob_penalty users_per_domain users_per_round
    share_sizes size_concentration at_ratio at_domains data image_size normalize augment pool_images
    val_ratio max_train max_val max_test model rounds batch_size lr eval_every epsilon attack_steps
    threat_model notes precision label_skew label_concentration classes_per_user local_epochs
    lr_schedule momentum weight_decay"""
_ROUNDS = "round train_seconds clean_loss adv_loss calibration_loss val_ra val_sa epoch_seconds"
LATER_SCORES = ["unseen_users", "unseen_ra", "unseen_sa"]
LATER_SCORES += ["worst_ra", "unseen_worst_ra", "balanced_ra", "balanced_sa", "majority_sa"]
COLUMNS = {
    RESULTS: list(dict.fromkeys([*KEY, *_RESULTS.split(), *Settings.names(), *LATER_SCORES])),
    ROUNDS: [*KEY, *_ROUNDS.split()],
    USERS: [*KEY, "test_bn", *UserReport._fields],
}
