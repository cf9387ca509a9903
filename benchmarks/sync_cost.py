"""What the launcher and its sync cost a CPU-bound job, beside the bare script.

Run `.ci/install s3`, then: python -m benchmarks.sync_cost

A shared machine's speed drifts by far more than 3% within minutes. So each run's wall time is
divided by its script's own CPU time, which drifts alike, before it is set against the bare run's.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from cloudtrain.launcher.manifest import Place
from tests.launcher.harness import Job, copied, mounted
from tests.services import environment, s3

TRAINER = """
    import os, time
    out = os.environ["CLOUDTRAIN_OUTPUT_DIR"]
    weights = bytearray(os.urandom({megabytes} << 20))
    with open(out + "/train.log", "w", 1) as log:
        for step in range(1, {steps} + 1):
            weights[step] = sum(number * number for number in range({work})) % 256
            print("step", step, "loss", 1 / step)
            print("step", step, file=log)
            if step % 100 == 0:
                with open(out + "/step-%d.ckpt" % step, "wb") as file:
                    file.write(weights)
                if step > 200:
                    os.remove(out + "/step-%d.ckpt" % (step - 200))
    print("cpu", time.process_time())
"""


def work_of_a_step() -> int:
    """The length of a loop that takes a tenth of a second here."""
    began = time.process_time()
    sum(number * number for number in range(50_000_000))
    return int(50_000_000 * 0.1 / (time.process_time() - began))


class Cost(NamedTuple):
    wall: float
    cpu: float  # of all its processes
    script_cpu: float


def run_bare(script: str, folder: Path) -> Cost:
    variables = {"CLOUDTRAIN_OUTPUT_DIR": str(folder), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-c", script]
    wall, cpu = measure(subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL))
    return Cost(wall, cpu, cpu)


def run_launched(script: str, folder: Path, output: Place) -> Cost:
    job = Job(folder, script, output=output, sync_interval=30.0).start()
    cost = Cost(*measure(job.processes[0]), job.printed("cpu")[0])
    if not any(name.endswith(".ckpt") for name in job.shelf().listing()):
        raise SystemExit(f"No checkpoint reached {output.location}")
    return cost


def measure(process: subprocess.Popen[bytes]) -> tuple[float, float]:
    """Wall time, and the CPU time of a process and all its descendants."""
    began = time.perf_counter()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args!r} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime


def show(label: str, cost: Cost, bare: Cost) -> None:
    slowdown = (cost.wall / cost.script_cpu) / (bare.wall / bare.script_cpu) - 1
    share = (cost.cpu - cost.script_cpu) / cost.wall
    cells = [label, f"{cost.wall:.1f}", f"{cost.script_cpu:.1f}", f"{slowdown:.1%}", f"{share:.1%}"]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="with a checkpoint every ten")
    parser.add_argument("--megabytes", type=int, default=100, help="of each checkpoint")
    options = parser.parse_args()
    sizes = {"megabytes": options.megabytes, "steps": 10 * options.seconds}
    script = textwrap.dedent(TRAINER).format(work=work_of_a_step(), **sizes)
    with tempfile.TemporaryDirectory() as name, s3.minio(Path(name)) as server:
        folder = Path(name)
        isolated = environment.isolated(folder)
        os.environ.clear()
        os.environ.update({**isolated, **server.env()})
        print("| Output | Wall, s | Script's CPU, s | Slowdown | Launcher's share of a core |")
        print("|---|---|---|---|---|")
        bare = run_bare(script, folder)
        show("bare script", bare, bare)
        bucket = copied(f"s3://{server.make_bucket()}/out")
        for label, output in {"bucket": bucket, "in place": mounted(folder / "out")}.items():
            show(label, run_launched(script, folder / label, output), bare)


if __name__ == "__main__":
    main()
