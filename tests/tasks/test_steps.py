"""What building and verifying share as steps."""

import pytest

from shardmill.errors import ShardmillError, TransientError
from shardmill.options import RunOptions
from shardmill.storage import Location
from shardmill.tasks.run.executor import Executor
from shardmill.tasks.verify import verify
from tests.support.building import Recorder, build, column, counting, number_ids, write

TEXTS = counting([5] * 40)
FAILS_LATER = """
import os
calls = []
def f(batch):
    calls.append(1)
    assert len(calls) != 3 or os.path.exists(__file__ + ".ok")
    return batch
"""


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", TEXTS)


@pytest.fixture(params=["build", "verify"])
def run(request, source, tmp_path, numbers, monkeypatch, quick_retries):
    """Runs the step while its units' first `faults` looks at a file fail."""
    output, real = tmp_path / "out", Location.stat
    if request.param == "verify":
        build(source, output, numbers)

    def run(faults, retries):
        reporter, left = Recorder(), list(range(faults))

        def stat(self):
            if left and reporter.progresses + reporter.notes and self.url.endswith((".parquet", ".jsonl")):
                raise TransientError(f"fault {left.pop()}")
            return real(self)

        monkeypatch.setattr(Location, "stat", stat)
        if request.param == "verify":
            reporter.note("Begun.")
            verify(Location(output), None, Executor(RunOptions(retries=retries)), reporter)
        else:
            build(source, output, numbers, retries=retries, reporter=reporter)
        return reporter

    return run


def test_a_transient_fault_is_tried_again_and_progress_reaches_the_end(run):
    reporter = run(faults=1, retries=1)
    assert ["will be tried again" in warning for warning in reporter.warnings] == [True]
    last = reporter.progresses[-1]
    assert (last.final, last.done) == (True, last.total)


def test_retries_run_out(run):
    with pytest.raises(ShardmillError, match="fault"):
        run(faults=99, retries=2)


def test_a_lasting_fault_starts_no_more_units_and_the_next_run_does_only_the_rest(source, tmp_path, numbers):
    options = {"transform": f"{write(tmp_path / 't.py', FAILS_LATER)}:f", "shard_size": 240}
    with pytest.raises(ShardmillError, match="Finished shards are kept"):
        build(source, tmp_path / "out", numbers, **options)
    done = len(list((tmp_path / "out/receipts").iterdir()))
    write(tmp_path / "t.py.ok", "")
    assert 2 == done == 5 - build(source, tmp_path / "out", numbers, **options).built
    assert column(tmp_path / "out") == number_ids(TEXTS)
