"""What holds for every stage, new ones too."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardmill.errors import ShardmillError
from shardmill.format.manifest import StoredColumn
from shardmill.pipeline import planning
from shardmill.pipeline.curation_pass import CurationPass
from shardmill.pipeline.ledger import Ledger
from shardmill.pipeline.run import run_stages
from shardmill.pipeline.stage import Context, StreamingStage
from shardmill.pipeline.stages import STAGES
from shardmill.sources.columns import ColumnRequest
from shardmill.sources.read import FileRange
from shardmill.tasks.plan.prepare import prepare
from tests.support.building import build, counting, job, rejects, rows, write

TEXTS = counting([3, 9, 1, 14, 2, 6])


class Host(StreamingStage):
    def needs(self):
        return [ColumnRequest("url", "--host", pa.string(), "record")]

    def adds(self):
        return [StoredColumn("host", "string")]

    def run(self, batches, account, context):
        for records in batches:
            urls = records.inputs["url"].to_pylist()
            records = account.reject(records, {row: "no host" for row, url in enumerate(urls) if "/" not in url})
            hosts = pc.replace_substring_regex(records.inputs["url"], "/.*", "")
            yield replace(records, columns=records.columns | {"host": hosts})


def test_a_new_stage_needs_only_to_be_listed(tmp_path, numbers, monkeypatch):
    source = write(tmp_path / "in.jsonl", [{"text": "1", "url": "a/x"}, {"text": "2", "url": "b"}])
    build(source, tmp_path / "out", numbers)
    monkeypatch.setattr(planning, "STAGES", [*STAGES[:4], Host, *STAGES[4:]])
    built = build(source, tmp_path / "out", numbers, max_rejected=1)
    assert (built.built, built.counts.rejected, rows(tmp_path / "out")) == (1, 1, [{"input_ids": [1, 0], "host": "a"}])
    assert [(reject.position, reject.reason) for reject in rejects(tmp_path / "out")] == [("line 2", "no host")]


STREAMING = [CurationPass, *(stage for stage in STAGES if issubclass(stage, StreamingStage))]


@pytest.mark.parametrize("stage", STREAMING)
@pytest.mark.parametrize("copies", [0, 2])
def test_any_stage_that_loses_or_doubles_records_fails_the_build(tmp_path, numbers, monkeypatch, stage, copies):
    real = stage.run
    monkeypatch.setattr(stage, "run", lambda *a, **k: (batch for batch in real(*a, **k) for _ in range(copies)))
    name = stage.name if isinstance(stage.name, str) else stage.__name__.lower()
    options = {"transform": f"{write(tmp_path / 't.py', 'f = dict')}:f", "pack": 8, "validation_fraction": 0.5}
    options |= {"sample": 1, "max_tokens": 99, "max_length": 8}
    options |= {"passages": {"stride": 1}, "curate": {"language": ["en", "unknown"]}}.get(name, {})
    options["split_by"] = "topic" if name.startswith(("namesplits", "splitby")) else None
    if name == "namesplitsbyscore":
        options["score"] = f"topic={write(tmp_path / 's.py', 'f = lambda texts: [1] * len(texts)')}:f"
    options["extract"] = "resiliparse" if name == "extract" else "auto"
    source = write(tmp_path / "in.jsonl", [{"text": text, "topic": "mills"} for text in TEXTS])
    if name == "tokenized":
        build(source, tmp_path / "old", numbers)
        source = tmp_path / "old"
    with pytest.raises(ShardmillError, match=f"the {name} stage don't add up"):
        build(source, tmp_path / "out", numbers, **options)
    assert not list((tmp_path / "out").rglob("*.parquet"))


@pytest.mark.parametrize("options", [{}, {"pack": 8}, {"pack": 8, "validation_fraction": 0.5, "max_length": 10}])
def test_each_record_reaches_the_writer_with_its_origin(tmp_path, numbers, options):
    files = {str(write(tmp_path / f"in/{n}.jsonl", ["", *TEXTS[n::2]])): ["", *TEXTS[n::2]] for n in range(2)}
    prepared, seen = prepare(job(tmp_path / "in", "", numbers, **options)), set()

    def check(_, records):
        for row in range(len(records)):
            url, line = records.origins.url(row), int(records.origins.positions[row])
            assert set(records.tokens.document(row).tolist()) <= {0, *map(int, files[url][line - 1].split())}
            seen.add((url, line))

    context = Context(
        ranges=map(FileRange.whole, prepared.listing.files),
        source_options={},
        budget=prepared.budget,
        ledger=Ledger(pytest.fail),
        read_asset=prepared.read_asset,
        fetch_asset=prepared.fetch_asset,
        write=check,
    )
    run_stages(prepared.recipe, context)
    assert seen == {(url, line) for url in files for line in (2, 3, 4)}


RELEASED = {
    "cc39b0ec7e0a46e5": {},
    "d4bb6c73421bebde": {"tokenizer": None},
    "1b941c761570b6ee": {"keep": ["id"], "max_length": 9},
    "28a3aaabb28978fa": {"pack": 8, "validation_fraction": 0.5},
    "f3ad2c88b7956061": {"transform": "t.py:f"},
    "364edd0a61ef0507": {"language": "German,en", "filter": "c4,gopher", "thresholds": {"lorem_ipsum": "off"}},
    "12a5261c1b809c0a": {"max_tokens": 9, "sample": 0.5, "max_length": 8, "stride": 1},
}


@pytest.mark.parametrize("released", RELEASED)
def test_a_recipe_keeps_the_fingerprint_that_it_was_released_with(tmp_path, numbers, monkeypatch, released):
    monkeypatch.chdir(write(tmp_path / "t.py", "f = dict").parent)
    source = write(tmp_path / "in.jsonl", [{"text": "1", "id": 1}])
    recipe = prepare(job(source, "", **{"tokenizer": numbers} | RELEASED[released])).recipe
    assert planning.fingerprint(recipe).startswith(released)


@pytest.mark.parametrize(("options", "message"), [({"keep": ["host"]}, "own output"), ({"pack": 8}, "--pack joins")])
def test_a_new_stages_column_is_never_lost_or_put_over_another(tmp_path, numbers, monkeypatch, options, message):
    monkeypatch.setattr(planning, "STAGES", [*STAGES[:4], Host, *STAGES[4:]])
    with pytest.raises(ShardmillError, match=message):
        build(
            write(tmp_path / "in.jsonl", [{"text": "1", "url": "a/x", "host": "mine"}]),
            tmp_path / "out",
            numbers,
            **options,
        )
