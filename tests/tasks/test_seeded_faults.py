"""Seeded faults at every kind of call that build, verify and gc make to a store: nothing lost, doubled or stuck."""

import errno
import random
from collections import Counter
from contextlib import suppress

import pytest

from shardmill.errors import ShardmillError
from shardmill.format.manifest import list_versions
from shardmill.tasks.gc import collect_garbage
from shardmill.tasks.verify import verify
from tests.support import tokenizers
from tests.support.building import build, column, counting, jsonl, number_ids, write
from tests.support.stores import LocalHadoop

TEXTS = counting([3] * 24)
CALLS = ("ls", "info", "cat_file", "pipe_file", "_open", "mv", "rm_file", "makedirs")
KINDS = ("once", "answer lost", "lasting", "denied")


class Faults:
    def __init__(self, seed, monkeypatch):
        self.chance, self.rate, self.broken, self.suffered = random.Random(seed), 0, set(), Counter()
        for name in CALLS:
            monkeypatch.setattr(LocalHadoop, name, self._faulty(name, getattr(LocalHadoop, name)))

    def _faulty(self, name, real):
        def call(fs, path, *arguments, **options):
            if (name, path) not in self.broken:
                if self.chance.random() >= self.rate:
                    return real(fs, path, *arguments, **options)
                kind = self.chance.choice(KINDS)
                self.suffered[name] += 1
                if kind == "denied":
                    raise PermissionError(errno.EACCES, "Permission denied")
                if kind == "answer lost":
                    real(fs, path, *arguments, **options)
                self.broken |= {(name, path)} if kind == "lasting" else set()
            raise OSError(errno.EIO, "Input/output error")

        return call

    def suffer(self, operation, rate):
        """Whether it succeeded. It may fail only with one of our own errors."""
        self.rate = rate
        try:
            with suppress(ShardmillError):
                return operation()
            return None
        finally:
            self.rate, self.broken = 0, set()


@pytest.mark.parametrize(("seed", "least"), [(0, 100), *(pytest.param(n, 500, marks=pytest.mark.slow) for n in (1, 2))])
def test_every_published_version_stays_whole(hdfs, tmp_path, monkeypatch, quick_retries, seed, least):
    faults, tokenizer = Faults(seed, monkeypatch), tokenizers.numbers(tmp_path, 100)
    # A gc that failed may have left its lease.
    monkeypatch.setattr("shardmill.tasks.build.leases.live_leases", lambda *_: {})
    monkeypatch.setattr("shardmill.tasks.gc.live_leases", lambda *_: {})
    rounds = 0
    while faults.suffered.total() < least:
        home, rounds = hdfs / str(rounds), rounds + 1
        output, versions, copies = home / "out", [], TEXTS[:2] * (rounds % 2 == 0)

        def run(home=home, dedup="exact" if rounds % 2 == 0 else "none"):
            return build(home / "in", home / "out", tokenizer, shard_size=200, max_rejected=0.5, retries=1, dedup=dedup)

        for count in (8, 16, 24):
            write(home / f"in/{count:02}/a.jsonl", jsonl(TEXTS[count - 8 : count] + copies) + b"bad\n")
            versions.append(number_ids(TEXTS[:count]))
            built = faults.suffer(run, 0.03)
            if built:
                assert column(output) == versions[-1]
            faults.suffer(lambda output=output: verify(output), 0.1)
            faults.suffer(lambda output=output: collect_garbage(output, 1, delete=True), 0.05)
            for version in list_versions(output):
                verify(output, version)
                assert column(output, version=version) in versions
        run()
        collect_garbage(output, 1, delete=True)
        assert column(output) == versions[-1]
    assert faults.suffered.keys() == set(CALLS)
