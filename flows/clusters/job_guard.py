"""A small process that cleans up after a run's batch jobs, even if the run's own process is killed."""

import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

_CLEAN_UP_SECONDS = 60
# It reads until its input ends, as that does when our process dies. Its arguments are the command that cancels jobs.
_SCRIPT = """
while read -r kind value; do
    if [ "$kind" = job ]; then ids="$ids $value"; else folder=$value; fi
done
[ -z "$folder" ] || rm -rf -- "$folder"
[ -z "$ids" ] || exec "$@" $ids
"""


class JobGuard:
    """A child process that cancels the batch jobs and removes the folder that it has been told of.

    It does that at the end of its `with` block, or when our process dies.
    After an orderly end the jobs are cancelled already. Doing it again covers a closing that was interrupted.
    """

    def __init__(self, cancel_command: str) -> None:
        self._process = subprocess.Popen(
            ["sh", "-c", _SCRIPT, "sh", *shlex.split(cancel_command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def add_job(self, job_id: str) -> None:
        self._tell("job", job_id)

    def make_folder(self, within: str) -> Path:
        """Return a new folder that only this user can read."""
        folder = tempfile.mkdtemp(prefix=".shardmill-", dir=os.path.abspath(within))
        if "\n" not in folder:  # The script would take a part of its path for the whole.
            self._tell("folder", folder)
        return Path(folder)

    def _tell(self, kind: str, value: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), os.fsencode(f"{kind} {value}\n"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_CLEAN_UP_SECONDS)
