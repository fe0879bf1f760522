"""The body of the verify flow: the same check as `shardmill verify`, spread over a cluster."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from shardmill.config import RunOptions
from shardmill.flows import cluster, worker
from shardmill.flows.fan_out import FanOut, Work
from shardmill.flows.watcher import Watcher
from shardmill.format.layout import manifest_path
from shardmill.format.manifest import read_manifest
from shardmill.format.receipt import StoredFile
from shardmill.storage import Location
from shardmill.tasks.verify import VerifyResult, verify
from shardmill.text import MIB, parse_size

_BYTES_PER_TASK = 256 * MIB
_FILES_PER_TASK = 64


def run_verify(root: Location, version: int | None, run: RunOptions) -> VerifyResult:
    watcher = Watcher()
    version = read_manifest(root, version).version
    reach = worker.Reach(worker.code_version(), [root / manifest_path(version)])

    def call(files: list[StoredFile], _: Work) -> tuple[Any, ...]:
        return worker.check_files, root, files

    def check_all(files: list[StoredFile]) -> Iterator[str | None]:
        works = [Work(group[0].path.rpartition("/")[2], partial(call, group)) for group in _groups(files)]
        with cluster.connect(run, len(works), reach, 0, watcher) as client:
            fan_out = FanOut(client, "verify-files", run.retries, parse_size(run.worker_memory), watcher)
            with closing(fan_out.run(works)) as ended:
                for work in ended:
                    if work.error:
                        raise work.error
                    yield from work.result

    result = verify(root, version, check_all)
    watcher.log(str(result))
    return result


def _groups(files: list[StoredFile]) -> list[list[StoredFile]]:
    groups: list[list[StoredFile]] = []
    for file in files:
        if not groups or len(groups[-1]) >= _FILES_PER_TASK or sum(f.size for f in groups[-1]) >= _BYTES_PER_TASK:
            groups.append([])
        groups[-1].append(file)
    return groups
