"""Seeded faults against real builds: `python -m tests.fault_suite --faults 100 --seed 1`.

Each round builds the same corpus to a new output, suffers some faults, and must end with the reference rows.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardmill.errors import ShardmillError
from shardmill.format.manifest import list_versions
from shardmill.storage import Location
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support import environment, servers, tokenizers
from tests.support.building import cli, column, number_ids, write
from tests.support.proxy import FAULTS, proxy
from tests.support.servers import children_of, is_alive, running, wait_for

PASSING = ("worker killed", "flaky store", "racing build", "racing gc")
"""A build must get through these by itself."""
FATAL = ("flow killed", "scheduler killed", "disk full")
"""After one of these, the same command must finish the build."""
SHARDS = 12
SLOW = "import time\ndef f(batch):\n    time.sleep(0.15)\n    return batch\n"


@contextmanager
def small_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True, capture_output=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def can_mount():
    with suppress(OSError, subprocess.CalledProcessError), tempfile.TemporaryDirectory() as folder, small_disk(folder):
        return True
    return False


class Suite:
    def __init__(self, folder, bucket, endpoint, prefect_url, seed):
        self.folder, self.bucket, self.endpoint = folder, Location(bucket), endpoint
        self.random, self.env, self.rounds = random.Random(seed), {"PREFECT_API_URL": prefect_url}, 0
        self.texts = [" ".join(map(str, self.random.choices(range(1, 999), k=50))) for _ in range(6000)]
        source = write(self.bucket / "in.jsonl", self.texts)
        self.arguments = [
            *("build", source, "--tokenizer", tokenizers.numbers(folder, 1000), "--json", "--workers", 2),
            *("--shard-size", -(-source.stat().size // SHARDS), "--transform", f"{write(folder / 'slow.py', SLOW)}:f"),
        ]

    def round(self, faults):
        self.rounds += 1
        with ExitStack() as stack:
            output, env = self.bucket / f"out-{self.rounds}", dict(self.env)
            if "disk full" in faults:
                disk = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                stack.enter_context(small_disk(disk))
                output, ballast = Location(disk / "out"), write(disk / "ballast", bytes(1_750_000))
            if "flaky store" in faults:
                chance = random.Random(self.random.random())
                choose = lambda *_: chance.choice(FAULTS) if chance.random() < 0.1 else None  # noqa: E731
                env["AWS_ENDPOINT_URL"] = stack.enter_context(proxy(self.endpoint, choose))
            arguments = [*self.arguments, "--output", output]
            status, error = self._suffer(faults, arguments, output, env)
            if set(faults) & set(FATAL):
                assert status != 0, "the fault came too late"
                if "disk full" in faults:
                    for part in ("may not fit", "No space left", f"file system, {disk}, has", "needs about"):
                        assert part in error, error
                    assert not list_versions(output)
                    ballast.unlink()
                done = sum(not name.startswith(".") for name in (output / "receipts").walk())
                assert json.loads(cli(*arguments, env=env).stdout)["shards_reused"] >= done
            else:
                assert status == 0, error
            assert list_versions(output) == [1]
            collect_garbage(output, delete=True)
            verify(output)
            assert column(output) == number_ids(self.texts)

    def _suffer(self, faults, arguments, output, env):
        with ExitStack() as stack:
            command = [sys.executable, "-P", "-m", "shardmill", *arguments]
            rival = stack.enter_context(running(command, env=env)) if "racing build" in faults else None
            parents = []
            if "scheduler killed" in faults:
                scheduler, address = stack.enter_context(servers.dask_scheduler())
                parents = [stack.enter_context(servers.dask_worker(address, env=env))]
                command += ["--scheduler", address]
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = stack.enter_context(running(command, env=env, stderr=log))

            def reach(receipts):
                wait_for(
                    lambda: process.poll() is not None or len((output / "receipts").walk()) >= receipts, every=0.03
                )

            reach(self.random.randint(1, 3))
            ended, collector = threading.Event(), threading.Thread()
            if "racing gc" in faults:
                collector = threading.Thread(target=self._collect, args=(output, ended))
            collector.start()
            if "worker killed" in faults:
                children = [child for parent in parents or [process] for child in children_of(parent)]
                self.random.choice([child for child in children if "spawn_main" in " ".join(child.cmdline())]).kill()
            if {"flow killed", "scheduler killed"} & set(faults):
                reach(self.random.randint(3, 6))
                ended.set()
                collector.join()
            children = children_of(process)
            if "scheduler killed" in faults:
                scheduler.kill()
            elif "flow killed" in faults:
                process.kill()
            process.wait(200)
            ended.set()
            collector.join()
            wait_for(lambda: not any(map(is_alive, children)), 30)
            assert rival is None or rival.wait(200) == 0
            log.seek(0)
            return process.returncode, log.read()

    def _collect(self, output, ended):
        while not ended.wait(0.1):
            with suppress(ShardmillError):
                collect_garbage(output, 1, delete=True)

    def choose(self, fatal_kinds):
        fatal = self.random.choice([None, *fatal_kinds])
        passing = [fault for fault in PASSING if self.random.random() < 0.65]
        if fatal:  # a rival would finish the build, and a disk may fill before there is a worker to kill
            passing = [f for f in passing if f != "racing build" and (fatal != "disk full" or f == "flaky store")]
        return [*passing, fatal] if fatal else passing or self.choose(fatal_kinds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    environment.isolate()
    fatal_kinds, suffered = FATAL if can_mount() else FATAL[:-1], Counter()
    with servers.s3_server() as endpoint, servers.prefect_server() as url, tempfile.TemporaryDirectory() as folder:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        Location("s3://faults").fs.call_s3("create_bucket", Bucket="faults")
        suite = Suite(Path(folder), "s3://faults", endpoint, url, options.seed)
        while suffered.total() < options.faults:
            faults = suite.choose(fatal_kinds)
            print(f"round {suite.rounds + 1}: {', '.join(faults)}", flush=True)
            suite.round(faults)
            suffered.update(faults)
    print(f"{suffered.total()} faults in {suite.rounds} rounds, each ending with the reference rows: {dict(suffered)}")


if __name__ == "__main__":
    main()
