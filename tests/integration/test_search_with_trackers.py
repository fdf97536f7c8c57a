"""Optuna, ASHA and the trackers, together."""

import json
import re
import socket
import sys

import pytest
from folders import scalars
from processes import TINY, command, manifest, succeed, table


@pytest.mark.slow
def test_a_whole_search_with_every_tracker(digits, tmp_path, monkeypatch):
    space = (
        "search: optuna\nsamples: 4\nwave: 3\nearly_stopping: asha\nlr: {log_uniform: [1e-4, 0.3]}"
    )
    (tmp_path / "space.yaml").write_text(space)
    for name, value in {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(tmp_path),
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(name, value)
    flags = ["--space", "space.yaml", "--data", digits, *TINY, "--rounds", 6, "--out", "out"]
    argv, out = command("tune", *flags, "--actors", 2), tmp_path / "out"
    output = succeed([*argv, "--track", "wandb,mlflow"], tmp_path).stdout
    trials, rounds = manifest(out)["trials"], table(out, "rounds").groupby("trial")
    stopped = [name for name, trial in trials.items() if trial["status"] == "stopped"]
    assert len(trials) == 4 and stopped and "Next wave: 1 trials" in output
    assert "Stopped early by ASHA" in output
    assert set(table(out, "results")["trial"]) == trials.keys() - stopped
    assert dict(rounds["round"].max()) == {name: 4 if name in stopped else 6 for name in trials}

    from mlflow import MlflowClient  # noqa: PLC0415 (only now that its telemetry is off)

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("fedrbn-ray").experiment_id])
    assert {run.info.run_name for run in runs} == trials.keys()
    for run in runs:
        ours = dict(rounds.get_group(run.info.run_name).set_index("round")["val_ra"].dropna())
        theirs = {m.step: m.value for m in client.get_metric_history(run.info.run_id, "val_ra")}
        assert theirs == pytest.approx(ours)
        assert scalars(out / "tensorboard" / run.info.run_name, "val_ra")[0] == pytest.approx(ours)
    logs = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert len(logs) == 4 and all(b"val_ra" in log for log in logs)
    sent = b"".join(logs) + repr([(run.data, run.info.user_id) for run in runs]).encode()
    private = [tmp_path, sys.prefix, "--track", "requirements.txt"]
    assert not [each for each in private if str(each).encode() in sent]
    # As a word, since a short name turns up in random ids.
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b".encode(), sent)
    assert not list(tmp_path.glob("wandb/offline-run-*/files/*"))

    killed = manifest(out)  # Between a trial's last row and the record of its stop.
    killed["trials"][stopped[0]]["status"] = "unfinished"
    (out / "manifest.json").write_text(json.dumps(killed))
    assert "3 of 4 trials are done" in succeed([*argv, "--resume"], tmp_path).stdout
    assert manifest(out)["trials"] == trials
