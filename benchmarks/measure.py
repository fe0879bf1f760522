"""Run a command, and watch its time, memory and disk."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

MIB = 1 << 20


@dataclass
class Run:
    seconds: float = 0.0
    result: dict = field(default_factory=dict)
    """The JSON object on its last line of output, if any."""
    largest: int = 0
    """The peak RSS of its largest process."""
    own: int = 0
    """The peak RSS of the process that was started."""
    scratch: int = 0
    workers: set = field(default_factory=set)
    timeline: list = field(default_factory=list)
    """Seconds, and the RSS of all its processes together."""


def folder_size(folder):
    total = 0
    for parent, _, names in os.walk(folder):  # Unlike rglob, this passes over a folder that has just been removed.
        for name in names:
            with suppress(OSError):
                total += Path(parent, name).stat().st_size
    return total


def measure(command, scratch, env=None):
    """`scratch` is an empty folder, which is the command's TMPDIR."""
    run, env = Run(), os.environ | {"TMPDIR": str(scratch)} | (env or {})
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=errors, env=env)
        ended = psutil.wait_procs([process], 0)[0]
        while not ended:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                sizes = [member.memory_info().rss for member in family]
                run.largest, run.own = max(run.largest, *sizes), max(run.own, sizes[0])
                run.timeline.append((time.perf_counter() - start, sum(sizes)))
                run.workers |= {member.pid for member in family if "--multiprocessing-fork" in member.cmdline()}
            run.scratch = max(run.scratch, folder_size(scratch))
            ended = psutil.wait_procs([process], 0.3)[0]
        run.seconds = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{errors.read()[-3000:]}")
        with suppress(ValueError, IndexError):
            run.result = json.loads(out.read().splitlines()[-1])
    return run


def in_turn(repeat, **contenders):
    """Each contender's runs. They take turns, so that a slow spell of the machine hits all alike."""
    rounds = [{name: contender() for name, contender in contenders.items()} for _ in range(repeat)]
    return {name: [runs[name] for runs in rounds] for name in contenders}


def whole(runs):
    return median(run.seconds for run in runs)


def reported(runs, name="seconds"):
    return median(run.result[name] for run in runs)


def mib(size):
    return f"{size / MIB:,.0f} MiB"


def table(*rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    print("\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:], ""]), flush=True)


def verdict(value, least=None, most=None, digits=2):
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if most is None else f"at most {most}"
    return f"{value:,.{digits}f} ({target}: {'met' if met else 'MISSED'})"
