"""Real processes are killed, and the run still ends with the bits of an unbroken one."""

import os
import re
import shlex
import signal

import pytest
from processes import TINY, Running, command, manifest, run, succeed, table, wait_until
from reference import check_against_one_process

SIX_USERS = [*TINY, "--users-per-domain", 3, "--cpus-per-actor", 0.25, "--max-train", 30]


def resume_command(output):
    return shlex.split(re.search(r"To go on: (.*)", output)[1])


def notices(out):
    return [text for trial in manifest(out)["trials"].values() for text in trial.get("notices", [])]


@pytest.mark.slow
def test_every_kind_of_death_with_2_5_6_and_1_actors(digits, tmp_path):
    out = tmp_path / "out"
    flags = ["--data", digits, *SIX_USERS, "--rounds", 120, "--eval-every", 9, "--out", out]
    with Running(command("train", *flags, "--actors", 2), out) as first:
        first.advance(3)
        first.kill_during("ClientActor.work")
        first.advance(3)
        assert notices(out) == ["a client actor died, and its work is repeated"]
        first.kill_during("Trainable.train")
        wait_until(lambda: len(notices(out)) >= 3)
        assert "its driver died" in notices(out)[1] and "continued from" in notices(out)[2]
        first.advance(3)
        os.killpg(first.process.pid, signal.SIGINT)
        output, status = first.end()
    assert status == 130 and "Unfinished: fedrbn_seed=0" in output
    again = resume_command(output)

    with Running([*again, "--actors", "5"], out) as second:
        second.advance(5)
        second.process.terminate()
        output, status = second.end()
    assert status == 1 and resume_command(output) == [*again, "--actors", "5"]

    with Running([*again, "--actors", "6"], out) as third:
        third.advance(5)
        for process in third.family():
            process.suspend()
        refused = run(again)
        third.kill_all()
    assert refused.returncode == 2 and "another command is writing" in refused.stderr

    *_, older, newest = sorted(out.glob("checkpoints/round-*"))
    os.truncate(newest, newest.stat().st_size // 2)
    output = succeed([*again, "--actors", "1"]).stdout
    assert f"continued from round {int(older.stem[6:])}" in output and "is damaged" in output
    assert [path.name for path in out.glob("checkpoints/*")] == ["round-000120.safetensors"]
    check_against_one_process(out)


@pytest.mark.slow
def test_clients_that_keep_dying_fail_the_trial_and_are_never_averaged_around(digits, tmp_path):
    out = tmp_path / "out"
    # One round is so long that none can end between two kills.
    flags = ["--data", digits, *SIX_USERS, "--attack-steps", 10**6, "--actors", 1, "--out", out]
    with Running(command("train", *flags), out) as doomed:
        for _ in range(4):
            doomed.kill_during("ClientActor.work")
        output, status = doomed.end()
    assert status == 1 and "a client actor died 4 times in a row" in output
    assert "--batch-size" in output and table(out, "rounds").empty


@pytest.mark.slow
def test_a_table_that_cannot_be_written_stops_the_run_with_one_line(digits, tmp_path):
    out = tmp_path / "out"
    flags = ["--data", digits, *SIX_USERS, "--rounds", 9999, "--actors", 1, "--out", out]
    with Running(command("train", *flags), out) as doomed:
        doomed.advance(3)
        (out / "kept.csv").hardlink_to(out / "rounds.csv")
        (out / "folder").symlink_to(tmp_path)
        (out / "folder").rename(out / "rounds.csv")
        output, status = doomed.end()
    assert status == 1 and "Traceback" not in output and "To go on" in output
    assert output.endswith(f"error: cannot write {out}/rounds.csv: Is a directory\n")
    saved = max(int(path.stem[6:]) for path in out.glob("checkpoints/round-*"))
    assert 1 <= saved <= table(out, "kept")["round"].max()


@pytest.mark.slow
def test_more_rounds_and_seeds_give_what_the_longer_sweep_would_have(digits, tmp_path):
    (tmp_path / "space.yaml").write_text("method: [fedrbn, fedrob]\nimage_size: 8")
    argv = command("tune", "--space", "space.yaml", "--data", digits, *TINY, "--out", "out")
    succeed([*argv, "--resume", "--actors", "1"], tmp_path)  # With no run there, it starts one.
    moved = digits.rename(tmp_path / "moved")
    argv += map(str, ["--rounds", 5, "--seeds", 2, "--data", moved, "--resume", "--actors", 1])
    output = succeed(argv, tmp_path).stdout
    assert output.count("continued from round 3") == 2
    assert len(table(tmp_path / "out", "results")) == 4
    check_against_one_process(tmp_path / "out")

    before = (tmp_path / "out/rounds.csv").read_bytes()
    output = succeed(argv, tmp_path).stdout
    assert "4 of 4 trials are done" in output and "starting Ray" not in output
    assert (tmp_path / "out/rounds.csv").read_bytes() == before
