"""Any shard size and any block size give the records that Python's own parsers give."""

import csv
import io
import json
import tempfile
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import SourceError
from shardmill.records.batch import Records, as_list
from shardmill.sources import content
from shardmill.sources.read import read_range
from shardmill.tasks.plan.planner import make_plan
from tests.sources import fuzz
from tests.support.building import job, ready_shards, write

texts = st.lists(st.text('ab ,;"\\\n\r\t{}[]é\u2028😀\ufeff', max_size=12), min_size=1, max_size=12)
sizes = st.integers(1, 80)


def read(name, data, shard_size, block_size, **options):
    with tempfile.TemporaryDirectory() as folder, patch.object(content, "CHUNK", block_size):
        source = write(Path(folder, name), data)
        plan = make_plan(job(source, f"{folder}/out", keep=["text:string"], shard_size=shard_size, **options))
        found, request = [], plan.recipe.request
        for (span,) in (shard.ranges for shard in ready_shards(plan)):
            for item in read_range(plan.open(span.file), span, request):
                found += as_list(item.columns["text"]) if isinstance(item, Records) else [item.content]
        return found


@settings(max_examples=150)
@given(texts, sizes, sizes, st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_json_lines(texts, shard_size, block_size, newline, escaped):
    data = newline.join(json.dumps({"x": [text], "text": text}, ensure_ascii=escaped) for text in texts)
    assert read("a.jsonl", data, shard_size, block_size) == texts


@settings(max_examples=150)
@given(texts, sizes, st.sampled_from([None, 2]))
def test_json_arrays(texts, block_size, indent):
    data = json.dumps([{"x": [{"y": text}], "text": text} for text in texts], indent=indent, ensure_ascii=False)
    assert read("a.json", data, 10, block_size) == texts


@st.composite
def cells(draw):
    text = draw(st.text('ab ,"\n\ré', max_size=8))
    bare = not text.startswith('"') and not set(text) & set(",\r\n")
    return text if bare and draw(st.booleans()) else '"' + text.replace('"', '""') + '"'


@settings(max_examples=300)
@given(st.lists(st.tuples(cells(), cells()), min_size=1, max_size=10), sizes, sizes, st.sampled_from(["\n", "\r\n"]))
def test_csv(rows, shard_size, block_size, newline):
    data = newline.join(["other,text", *map(",".join, rows)])
    expected = [row["text"] for row in csv.DictReader(io.StringIO(data, newline=""), strict=True)]
    assert read("a.csv", data, shard_size, block_size) == expected


@settings(max_examples=300)
@given(st.text('a,""\n', max_size=40), sizes, sizes)
def test_even_broken_csv_reads_the_same_in_parts(body, shard_size, block_size):
    data = "other,text\n" + body
    whole = read("a.csv", data, 1000, 1000, delimiter=",")
    assert sorted(read("a.csv", data, shard_size, block_size, delimiter=",")) == sorted(whole)


@settings(max_examples=150)
@given(texts, sizes, sizes)
def test_text_lines(texts, shard_size, block_size):
    data = "first\n" + "\n".join(texts) + "\n"
    assert read("a.txt", data, shard_size, block_size, format="text") == data.replace("\r\n", "\n").split("\n")[:-1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_reader_that_ends_before_its_range_does_fails(name, monkeypatch):
    real = content.SourceBytes.chunks
    monkeypatch.setattr(content.SourceBytes, "chunks", lambda *arguments: islice(real(*arguments), 2))
    with pytest.raises(SourceError, match="not read to its end"):
        read(name, "text\n" + '{"text": "a"}\n' * 9, 1000, 20)


@pytest.mark.parametrize("name", fuzz.FORMATS)
def test_mutated_files_read_the_same_in_parts(name):
    for seed in [*range(100), 270]:
        fuzz.check(name, seed)
