"""Follow a page of the manual as its reader would, and check that each command prints what the page shows.

A block whose first line is a comment such as "# job.yaml" is saved under that name. In a `console` block, a line that
starts with "$ " is run, and those below it must come in its output in that order. "..." stands for lines left out.
"""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from tests.support.building import ROOT
from tests.support.servers import free_port, wait_for

SHOWN_FOLDER = "/data/tour"
SHOWN_PORTS = ("4200", "8786", "8787")


def blocks_of(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def steps_of(block):
    """Yield each command, and the lines that are shown below it."""
    for step in re.split(r"(?m)^\$ ", block.replace("\\\n", ""))[1:]:
        command, *shown = step.splitlines()
        yield command, [line for line in shown if line.strip() not in ("", "...")]


def comparable(line):
    """Leave out what differs from run to run: rates, and numbers with a decimal point, such as times and losses."""
    line = re.sub(r"\d[\d,]*\.\d+|[\d,]+(?= tokens/s)|[KM]iB", "#", line)
    return " ".join(line.split())


class Reader:
    """Someone at a terminal in `folder`. Whatever they start in the background is stopped at the end."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.env = dict(os.environ, PREFECT_HOME=str(folder / ".prefect"), COLUMNS="200", OMP_NUM_THREADS="1")
        self.env["PATH"] += f"{os.pathsep}{ROOT / '.venv/bin'}"  # The trainers' environment lacks the programs.
        self._real = {SHOWN_FOLDER: str(folder)} | {port: str(free_port()) for port in SHOWN_PORTS}

    def localized(self, text):
        return re.sub("|".join(self._real), lambda found: self._real[found[0]], text)

    def run(self, command, shown):
        """Return what the command printed, as the page would show it."""
        command = self.localized(command)
        if command.startswith("export "):
            self.env.update([command.removeprefix("export ").split("=", 1)])
            return ""
        log = self.folder.parent / f"log-{len(list(self.folder.parent.iterdir()))}"
        process = self._stack.enter_context(self._started(command.removesuffix("&"), log))
        if command.endswith("&"):
            wait_for(lambda: process.poll() is not None or not self._first_missing(shown, log.read_text()))
            assert process.poll() is None, log.read_text()
        else:
            should_fail = any(line.startswith("error:") for line in shown)
            assert bool(process.wait(timeout=300)) == should_fail, f"{command}\n{log.read_text()}"
        output = log.read_text()
        assert not (missing := self._first_missing(shown, output)), f"{command}\nlacks: {missing}\n{output}"
        for shown_text, real in self._real.items():
            output = output.replace(real, shown_text)
        return output

    def _first_missing(self, shown, output):
        lines = map(comparable, output.splitlines())
        return next((line for line in shown if comparable(self.localized(line)) not in lines), None)

    @contextmanager
    def _started(self, command, log):
        with open(log, "w") as out:
            options = {"cwd": self.folder, "env": self.env, "stdout": out, "stderr": out, "start_new_session": True}
            process = subprocess.Popen(["bash", "-c", command], stdin=subprocess.DEVNULL, **options)
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                process.wait(timeout=60)


def follow(page, tmp_path, may_differ=()):
    """Return the output of each command. The working folder is `tour`, beside the clone's examples.

    The shown lines that start with `may_differ` are left to the caller to check.
    """
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "tour").mkdir()
    transcript = {}
    with ExitStack() as stack:
        reader = Reader(tmp_path / "tour", stack)
        for language, block in blocks_of(page):
            if name := re.match(r"# (\w+\.(py|yaml))\n", block):
                (reader.folder / name[1]).write_text(reader.localized(block))
            elif language == "console":
                for command, shown in steps_of(block):
                    transcript[command] = reader.run(command, [x for x in shown if not x.startswith(may_differ)])
    return transcript
