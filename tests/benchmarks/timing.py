"""Measuring whole processes, and printing the table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from tests.processes import COMMAND, ENVIRONMENT


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    output: str

    def __add__(self, other):
        """Of one process after another."""
        return Cost(self.seconds + other.seconds, max(self.megabytes, other.megabytes), self.output + other.output)

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"


def run(*command, status=0):
    """The peak is the process's own resident memory. Needs Linux."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        environment = {key: value for key, value in ENVIRONMENT.items() if key != "PYTHONDONTWRITEBYTECODE"}
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
        _, ending, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ending)
        output.seek(0)
        text = output.read()
    if child.returncode != status:
        raise SystemExit(f"{command} exited with {child.returncode}:\n{text[-2000:]}")
    return Cost(seconds, usage.ru_maxrss / 1024, text)


def python(code, *arguments, status=0):
    return run(sys.executable, "-c", code, *arguments, status=status)


def bndiag(*arguments, status=0):
    return python(COMMAND, *arguments, status=status)


def side_by_side(repeats, *jobs):
    """Each job's median time and memory. They take turns, so that a busy spell slows them alike."""
    rounds = [[job() for job in jobs] for _ in range(repeats)]
    return [
        Cost(
            statistics.median(c.seconds for c in costs), statistics.median(c.megabytes for c in costs), costs[0].output
        )
        for costs in zip(*rounds, strict=True)
    ]


def row(work, ours, beside, theirs, result):
    print(f"| {work} | {ours} | {beside}: {theirs} | {result} |", flush=True)
