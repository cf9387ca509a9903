"""One round of the fault test: a job that is hit at seeded moments, through the real command line.

    expected = undisturbed(tmp_path / "plain")
    Round(tmp_path / "hit", seed=1, backend="local").play([kill_script, kill_launcher], expected)

A fault is a function of the round. It returns True if the run may then need `resume`.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests.jobs import write_job
from tests.services import s3
from tests.waiting import wait_for

TRAINER = Path(__file__).with_name("fault_trainer.py")
CLOUDTRAIN = [sys.executable, "-m", "cloudtrain"]
PATIENCE = 300


def undisturbed(folder):
    """The files that the trainer leaves when it runs bare."""
    folder.mkdir(parents=True)
    variables = {"CLOUDTRAIN_OUTPUT_DIR": str(folder), "CLOUDTRAIN_NODE_RANK": "0"}
    subprocess.run([sys.executable, TRAINER], env=variables, check=True, capture_output=True)
    return _contents(folder)


class Round:
    """`env` adds variables for the command line, and the other fields go into the spec."""

    def __init__(self, folder, seed, env=(), **fields):
        self.chance = random.Random(seed)
        self.name = f"fault-{uuid.uuid4().hex[:8]}"
        self.client = None
        self.resumes = 0
        self.hits = []  # the faults that found the job running
        self._folder = folder
        self._env = {**os.environ, **dict(env)}
        self._excuses = 0
        own = {"name": self.name, "env": {"FAULT_ROUND": self.name}, "convention": "none"}
        defaults = {"sync_interval": "0.3s", "retries": 5, "timeout": "20m"}
        self._spec = write_job(folder, TRAINER.read_text(), **own, **{**defaults, **fields})

    def play(self, faults, expected):
        try:
            self._start("submit", self._spec)
            for fault in faults:
                self._hit(fault)
            while (run := self._wait())["state"] != "succeeded":
                self._resume(run)
            log = self.cli("logs", self.name).stdout
            assert "TORN" not in log, log
            assert self.cli("download", self.name, self._folder / "download").returncode == 0
            found = _contents(self._folder / "download")
            assert found == expected, (sorted(found), log)
            wait_for(lambda: not self.launchers() + self.scripts(), "every process to end", 30)
            return run
        finally:
            kill_client(self)
            _kill(self.launchers() + self.scripts())

    def scripts(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("FAULT_ROUND") == self.name]

    def launchers(self):
        """The processes, in a container too, that were started on this round's manifest."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                words = process.cmdline()
                if len(words) > 2 and words[1].endswith("boot.py"):
                    manifest = Path(f"/proc/{process.pid}/cwd", words[2])
                    if words[2].startswith("/"):
                        manifest = Path(f"/proc/{process.pid}/root{words[2]}")
                    if self.name in manifest.read_text():
                        found.append(process)
        return found

    def _hit(self, fault):
        wait_for(lambda: self.launchers() or self.client.poll() is not None, "a launcher", PATIENCE)
        time.sleep(self.chance.uniform(0, 2.5))
        if self.launchers():
            self.hits.append(fault.__name__)
        if fault(self):
            self._excuses += 1
            run = self._wait()
            if run["state"] != "succeeded":
                self._resume(run)

    def _wait(self):
        self.client.wait(PATIENCE)
        done = self.cli("wait", self.name, "--json")
        assert "state" in json.loads(done.stdout), done.stdout
        return json.loads(done.stdout)

    def _resume(self, run):
        self.resumes += 1
        log = (self._folder / "client.log").read_text(errors="replace")
        assert self.resumes <= self._excuses, f"the run failed by itself: {run}\n{log}"
        self._start("resume", self.name)

    def _start(self, *arguments):
        with open(self._folder / "client.log", "ab") as log:
            command = [*CLOUDTRAIN, *arguments]
            self.client = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)

    def cli(self, *arguments):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run([*CLOUDTRAIN, *arguments], env=self._env, check=False, **options)


def kill_script(game):
    wait_for(lambda: game.scripts() or not game.launchers(), "the script", PATIENCE)
    _kill(_one_of(game, game.scripts()))


def kill_launcher(game):
    _kill(_one_of(game, game.launchers()))
    return True


def kill_machine(game):
    """Every process at one instant, so that none can tidy up after another."""
    processes = game.launchers() + game.scripts()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    _kill(processes)
    return True


def kill_client(game):
    game.client.kill()
    game.client.wait()


def stop_run(game):
    game.cli("stop", game.name)
    return True


def container_killer(engine):
    def kill_container(game):
        import docker

        with contextlib.suppress(docker.errors.APIError):
            ours = engine.client.containers.list(filters={"name": game.name}, ignore_removed=True)
            for container in ours[:1]:
                container.kill()
        return True

    return kill_container


def store_cutter(proxy):
    """`proxy` stands between the job and its store, and drops every connection while down."""

    def cut_store_off(game):
        proxy.down = True
        try:
            _outage(game)
        finally:
            proxy.down = False

    return cut_store_off


class MortalStore(contextlib.ExitStack):
    """A MinIO for one round. Its fault kills it, and starts it again on the same data."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        folder.mkdir(parents=True)
        self.server = self.enter_context(s3.minio(folder))

    def kill_store(self, game):
        self.close()
        _outage(game)
        self.enter_context(s3.minio(self._folder, again=self.server))


def _outage(game):
    if game.chance.random() < 0.5:
        _kill(_one_of(game, game.scripts()))
    time.sleep(game.chance.uniform(0.5, 7))


def _one_of(game, processes):
    ordered, pick = sorted(processes, key=lambda process: process.pid), game.chance.random()
    return ordered[int(pick * len(ordered)) :][:1]


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
