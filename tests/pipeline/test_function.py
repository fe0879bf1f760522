"""A transform that is passed as a function."""

import os
import subprocess
import sys
import threading
from functools import partial

import pytest

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import ROOT, build, column, write

CELL = """
WORDS = {words}

def wanted(text):
    return text in WORDS or text in {{"x", "y", "z"}}

def clean(batch):
    return {{"text": [text{change} for text in batch["text"] if wanted(text)]}}
"""
NOTEBOOK = """
import sys
from tests.support.building import build
exec(compile("\\n" * len(sys.argv[2]) + sys.argv[1], sys.argv[2], "exec"))
print(build(sys.argv[3], sys.argv[4], transform=clean).built)
"""


@pytest.mark.slow
def test_only_a_change_to_it_or_to_what_it_uses_rebuilds(tmp_path):
    source, runs = write(tmp_path / "in.jsonl", ["a", "b", "c"]), iter(range(1, 9))

    def built(words="{'a', 'b', 'q'}", change=""):
        run = next(runs)  # a new kernel gives the cell another name and place, and sets another order
        arguments = [CELL.format(words=words, change=change), "cell" * run, source, tmp_path / "out"]
        env = os.environ | {"PYTHONHASHSEED": str(run)}
        count = subprocess.check_output([sys.executable, "-c", NOTEBOOK, *arguments], cwd=ROOT, env=env)
        return int(count), column(tmp_path / "out", "text")

    assert [built(), built()] == [(1, ["a", "b"]), (0, ["a", "b"])]
    assert [built("{'a', 'c'}"), built(change=".upper()")] == [(1, ["a", "c"]), (1, ["A", "B"])]


def add(ending, batch):
    return {"text": [text + ending for text in batch["text"]]}


def test_closures_and_partials_count_with_their_values(tmp_path):
    source = write(tmp_path / "in.jsonl", ["a"])
    for ending in "12":
        for transform in (partial(add, ending), lambda batch, ending=ending: add(ending, batch)):
            build(source, tmp_path / "out", transform=transform)
            assert column(tmp_path / "out", "text") == ["a" + ending]


def test_its_faults_are_explained(tmp_path):
    source, lock = write(tmp_path / "in.jsonl", ["a"]), threading.Lock()
    with pytest.raises(UsageError, match=r"can't be sent to the workers.*lock"):
        build(source, tmp_path / "out", transform=lambda batch: lock and batch)
    with pytest.raises(ShardmillError, match=r"(?s)failed on .*in\.jsonl.*KeyError: 'txet'"):
        build(source, tmp_path / "out", transform=lambda batch: batch["txet"])
