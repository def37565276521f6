"""A process of `attnkit diagnose`, and how one is started and heard.

It reads a `Job` from its input, and writes a line of JSON for each result as soon as it has one. It ends at the first
error of the device, after which a GPU refuses all work.
"""

import faulthandler
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from . import choices, runner, suite
from .device import Device
from .machine import open_machine
from .report import versions
from .runner import Result

_STARTING_SECONDS = 60  # for a GPU's context and the probes' memory
_DYING_SECONDS = 5
_LOG_LINES = 30


@dataclass
class Job:
    stage: str
    """"verify", "repeat" or "bench"."""
    runs: list[tuple[str, str]]
    """Cases and kernel sets, by case."""
    device: str
    threads: int
    patience: float
    """The seconds without a result after which a worker gives up."""


class Worker:
    def __init__(self, job: Job) -> None:
        self.versions: dict[str, str] = {}
        self.out_of_time = False
        self._job = job
        self._log = ""
        self._status: int | None = None

    def results(self, deadline: float) -> Iterator[Result]:
        """Runs the job, until `time.monotonic()` reaches the deadline."""
        # With -P, a folder named attnkit in the current one cannot stand in for this package.
        command = [sys.executable, "-P", "-m", __name__]
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as job:
            job.write(json.dumps(asdict(self._job)).encode())
            job.seek(0)
            process = subprocess.Popen(command, stdin=job, stdout=subprocess.PIPE, stderr=log, env=_environment())
            threading.Thread(target=_forward, args=(process.stdout, lines), daemon=True).start()
            try:
                while (line := lines.get(timeout=max(deadline - time.monotonic(), 0))).endswith(b"\n"):
                    fields, self.versions = json.loads(line)
                    yield Result(**fields)
                with suppress(subprocess.TimeoutExpired):
                    self._status = process.wait(_DYING_SECONDS)
            except queue.Empty:
                self.out_of_time = True
            finally:
                process.kill()
                with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver may never end
                    process.wait(_DYING_SECONDS)
                log.seek(0)
                self._log = log.read().decode(errors="replace")

    def cause_of_death(self) -> str:
        if "Timeout (" in self._log:  # faulthandler's word
            return f"hung for {self._job.patience:g} seconds"
        if self._status is not None and self._status < 0:
            return f"killed its process: {signal.strsignal(-self._status)}"
        return f"ended its process with status {self._status}"

    def last_words(self) -> str:
        return "\n".join(self._log.partition("\nExtension modules:")[0].strip().splitlines()[-_LOG_LINES:])


def _environment() -> dict[str, str]:
    """With this package on the path, if only the current folder put it on ours."""
    home = Path(__file__).parents[2]
    if home != Path.cwd():
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))}


def _forward(pipe: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def _run(job: Job) -> Iterator[Result]:
    device = Device(choices.device(job.device))
    cases = {case.name: case for case in (suite.all_checks if job.stage == "verify" else suite.all_cases)(device.type)}
    machine = open_machine(device, job.threads) if job.stage == "bench" else None
    for name, runs in itertools.groupby(job.runs, key=lambda run: run[0]):
        kernel_sets = [kernel_set for _, kernel_set in runs]
        faulthandler.dump_traceback_later(job.patience, exit=True)
        if machine:
            seconds = runner.SECONDS[device.type] * len(kernel_sets)
            yield from runner.measure(machine, cases[name], kernel_sets, seconds, lambda _: True)
        else:
            check = runner.verify if job.stage == "verify" else runner.repeat
            yield from check(device, cases[name], kernel_sets, job.threads)


def main() -> None:
    job = Job(**json.load(sys.stdin))
    # Its watchdog needs no interpreter lock, says where the process stands, and ends even one that has lost its parent.
    faulthandler.dump_traceback_later(job.patience + _STARTING_SECONDS, exit=True)
    faulthandler.enable()
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)  # whatever a library prints goes to the log
        for result in _run(job):
            print(json.dumps([asdict(result), versions()], default=str), file=parent, flush=True)
            if result.broke_device():
                break
            faulthandler.dump_traceback_later(job.patience, exit=True)


if __name__ == "__main__":
    main()
