"""Keep the workers of a dask-jobqueue cluster running, and see that none of its batch jobs outlives the run.

dask-jobqueue submits jobs and cancels them, but never asks what became of one. A job that is cancelled, or reaches its
time limit, would not be replaced. And a job that waits in the queue would look the same as one that failed to start.
"""

import asyncio
import logging
import math
import os
import shlex
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import dask
from distributed import Client, Security, Status
from distributed.utils import format_dashboard_link

from shardmill.common.text import parse_size, plural
from shardmill.errors import ShardmillError
from shardmill.flows.clusters import settings
from shardmill.flows.clusters.base import OwnCluster
from shardmill.flows.clusters.job_guard import JobGuard
from shardmill.options import RunOptions

_LOOK_SECONDS = 1
_QUEUE_SECONDS = 10  # The batch system is shared by many users, so it is asked only this often.
_COMMAND_SECONDS = 60
_ABSENT_SECONDS = 60  # A job whose workers have all been gone for so long is replaced. A nanny restarts one sooner.
_FAILED_STARTS = 3  # for each job that is wanted, before giving up


def submits_jobs(cluster_class: Any) -> bool:
    return getattr(cluster_class, "job_cls", None) is not None


def with_defaults(cluster_class: Any, given: dict[str, Any], run: RunOptions, guard: JobGuard) -> dict[str, Any]:
    """Return the class's arguments, with ours wherever neither the job file nor Dask's configuration has any."""
    section = given.get("config_name") or cluster_class.job_cls.config_name

    def chosen(name: str) -> Any:
        return given.get(name, dask.config.get(f"jobqueue.{section}.{name}", None))

    cores = chosen("cores") or 1
    processes = chosen("processes") or cores  # One thread for each process is the fastest.
    variables = settings.as_variables(settings.of_cluster(run))
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    arguments = given | {
        "cores": cores,
        "processes": processes,
        # dask-jobqueue rounds each worker's share to two decimals, which must not take it below --worker-memory.
        "memory": chosen("memory") or f"{processes * _rounded_up(parse_size(run.worker_memory))}B",
        "job_script_prologue": [*exports, *(chosen("job_script_prologue") or [])],
        "worker_extra_args": [*(chosen("worker_extra_args") or []), "--no-dashboard"],
        "scheduler_options": {"dashboard_address": run.dashboard_address} | (chosen("scheduler_options") or {}),
        "silence_logs": given.get("silence_logs", logging.CRITICAL),
    }
    if "security" not in given and "protocol" not in given:
        has_own_keys = dask.config.get("distributed.comm.tls.ca-file")
        shared_folder = os.path.expanduser(os.path.expandvars(chosen("shared_temp_directory") or "~"))
        arguments["security"] = Security() if has_own_keys else _new_keys(guard.make_folder(within=shared_folder))
    return arguments


def _new_keys(folder: Path) -> Security:
    """Return TLS keys for this run alone, in a folder that the jobs can read.

    The scheduler must listen on a network that other users share, and whoever reaches it can run code as we do.
    """
    made = Security.temporary()
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    key.write_text(str(made.tls_worker_key))
    certificate.write_text(str(made.tls_worker_cert))
    paths = {"tls_ca_file": str(certificate)}
    for role in ("client", "scheduler", "worker"):
        paths |= {f"tls_{role}_key": str(key), f"tls_{role}_cert": str(certificate)}
    return Security(require_encryption=True, **paths)


def _rounded_up(size: int) -> int:
    return size if dask.utils.parse_bytes(dask.utils.format_bytes(size)) >= size else math.ceil(size * 1.01)


@dataclass
class _Job:
    name: str  # dask-jobqueue's, with which the names of its workers start
    had_worker_at: float | None = None
    is_queued: bool = True  # until the batch system says otherwise


class BatchCluster(OwnCluster):
    """A cluster of batch jobs. Within its `with` block, a thread replaces each job that has ended."""

    def __init__(self, client: Client, run: RunOptions, guard: JobGuard) -> None:
        super().__init__(client, most_workers=run.workers or 0)
        self._guard = guard
        self._is_slurm = self.dask_cluster.job_cls.submit_command == "sbatch"
        self._jobs: dict[str, _Job] = {}  # by id
        self._failed_starts: list[str] = []  # the ids of jobs that gave no worker, since the last that gave one
        self._refusal: str | None = None  # why the last job couldn't be submitted
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_jobs, name="shardmill-jobs", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join(_COMMAND_SECONDS)
        self.client.sync(self._drop_refused)

    @property
    def dashboard_link(self) -> str:
        """The dashboard's URL. Dask's own has the scheduler's address, even if the dashboard is only on loopback."""
        server = self.dask_cluster.scheduler.http_server
        if server.address == "127.0.0.1":
            return str(format_dashboard_link(server.address, server.port))
        return super().dashboard_link

    def expects_workers(self) -> bool:
        jobs = list(self._jobs.values())
        if self._refusal and not jobs:
            raise ShardmillError(f"the batch system takes no job: {self._refusal} Check --cluster.")
        if self._has_given_up:
            raise ShardmillError(
                f"{plural(len(self._failed_starts), 'batch job')} in a row ended without starting a worker. The last "
                f"was {self._failed_starts[-1]}. Read its output, which the cluster's log_directory can place."
            )
        return self._is_slurm and any(job.is_queued for job in jobs)

    @property
    def _has_given_up(self) -> bool:
        has_workers = bool(self.dask_cluster.scheduler_info["workers"])
        wanted = max(len(self.dask_cluster.worker_spec), 1)
        return not has_workers and len(self._failed_starts) >= _FAILED_STARTS * wanted

    def _keep_jobs(self) -> None:
        asked_at = time.monotonic()
        while not self._stopped.wait(_LOOK_SECONDS):
            self.client.sync(self._note_jobs)
            if time.monotonic() - asked_at >= _QUEUE_SECONDS and not self._has_given_up:
                self.client.sync(self._replace, self._find_ended())
                asked_at = time.monotonic()

    async def _note_jobs(self) -> None:
        """Note new jobs, and those that have a worker. This runs on Dask's event loop, which changes both."""
        submitted = {job.job_id: name for name, job in self.dask_cluster.workers.items() if job.job_id}
        for job_id in submitted.keys() - self._jobs.keys():
            self._guard.add_job(job_id)
        self._jobs = {job_id: self._jobs.get(job_id) or _Job(name) for job_id, name in submitted.items()}
        names = {str(worker["name"]) for worker in self.dask_cluster.scheduler_info["workers"].values()}
        names |= {name.rpartition("-")[0] for name in names}  # A job with several workers numbers them.
        for job in self._jobs.values():
            if job.name in names:
                if job.had_worker_at is None:
                    self._failed_starts = []
                job.had_worker_at = time.monotonic()
                job.is_queued = False

    def _find_ended(self) -> list[str]:
        """Return the ids of the jobs that will give no more work."""
        states = _slurm_states() if self._is_slurm else None
        ended = []
        for job_id, job in self._jobs.items():
            is_absent = job.had_worker_at is not None and time.monotonic() - job.had_worker_at > _ABSENT_SECONDS
            is_gone = states is not None and job_id not in states
            if states is not None:
                job.is_queued = states.get(job_id) in ("PENDING", "CONFIGURING")
            if is_gone or (is_absent and not job.is_queued):  # A job that was preempted may be queued again.
                ended.append(job_id)
        return ended

    async def _replace(self, job_ids: list[str]) -> None:
        """Cancel these jobs, and submit those that the cluster then lacks."""
        ended = {job_id: self._jobs[job_id] for job_id in job_ids}
        self._failed_starts += [job_id for job_id, job in ended.items() if job.had_worker_at is None]
        submitted = self.dask_cluster.workers
        await asyncio.gather(*(submitted.pop(job.name).close() for job in ended.values() if job.name in submitted))
        await self._drop_refused()
        try:
            await self.dask_cluster
            self._refusal = None
        except (RuntimeError, OSError) as error:  # The queue may only be full, so this is tried again.
            self._refusal = " ".join(str(error).rpartition("stderr:")[2].split())

    async def _drop_refused(self) -> None:
        """Forget the jobs that the batch system didn't take. Dask would trip over them as it closes."""
        submitted = self.dask_cluster.workers
        for name in [name for name, job in submitted.items() if not job.job_id]:
            submitted.pop(name).status = Status.failed


def _slurm_states() -> dict[str, str] | None:
    """Return the state of each of this user's jobs that hasn't ended, by id, or None if Slurm doesn't answer."""
    command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A %T"]
    # A user's own defaults for squeue could hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        listing = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True, timeout=_COMMAND_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return dict(line.split(maxsplit=1) for line in listing.stdout.splitlines() if line.strip())
