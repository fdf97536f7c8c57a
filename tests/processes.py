"""Running the commands as real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil

TINY = ["--users-per-domain", "4", "--rounds", "3", "--warmup-rounds", "1", "--eval-every", "2"]
TINY += ["--batch-size", "8", "--attack-steps", "2"]


def command(name, *flags):
    return [sys.executable, "-m", f"fedrbn_ray.{name}", *map(str, flags)]


def environment(**values):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""} | values


def run(argv, cwd=None, **env):
    return subprocess.run(
        argv, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=400
    )


def succeed(argv, cwd=None, **env):
    done = run(argv, cwd, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def table(folder, name):
    return pd.read_csv(folder / f"{name}.csv")


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return found


def hear():
    """A background job ignores SIGINT, nohup ignores SIGHUP, and a child would inherit both."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Running:
    """A command in the background, in a process group of its own."""

    def __init__(self, argv, out, cwd=None, **env):
        self.out = out
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = psutil.Popen(
            argv, cwd=cwd, env=environment(**env), start_new_session=True, preexec_fn=hear, **pipes
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill_all()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def rounds(self):
        path = self.out / "rounds.csv"
        return path.read_bytes().count(b"\n") - 1 if path.exists() else 0

    def advance(self, rounds):
        target = self.rounds() + rounds
        wait_until(lambda: self.process.poll() is not None or self.rounds() >= target)
        assert self.process.poll() is None, self.process.stdout.read()

    def suspend_during(self, title):
        """Ray shows in a worker's title the call that it is in."""

        def caught():
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    if title in "".join(process.cmdline()):
                        process.suspend()
                        if title in "".join(process.cmdline()):
                            return process
                        process.resume()

        return wait_until(caught)

    def kill_during(self, title):
        (victim := self.suspend_during(title)).kill()
        wait_until(lambda: not lives(victim))  # Or the next call may catch the same one.

    def kill_all(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()

    def end(self):
        """Its output and status, once none of its processes is left."""
        family = self.family()[1:]
        output = self.process.communicate(timeout=300)[0]
        _, alive = psutil.wait_procs(family, timeout=0)
        wait_until(lambda: not any(map(lives, alive)), 30)
        return output, self.process.returncode


def lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def complaints(done):
    """Its standard error, less Ray's one line when a home folder has no token yet."""
    return [line for line in done.stderr.splitlines() if "new authentication token" not in line]
