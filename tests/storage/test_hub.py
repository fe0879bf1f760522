"""hf://, through huggingface_hub's client, against a stand-in for the Hub and its CDN."""

import hashlib
import io
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.sources.listing import list_sources
from shardmill.storage import Location
from shardmill.tasks.plan.planner import make_plan
from tests.support.building import build, column, job, jsonl
from tests.support.files import parquet
from tests.support.hub import REPOSITORY, serving_hub

TEXTS = [hashlib.sha256(b"%d" % number).hexdigest() * 8 for number in range(6000)]


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "dummy")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    with serving_hub() as state:
        yield state


def test_a_build_fetches_little_more_than_the_file_and_asks_the_hub_only_a_few_times(hub, tmp_path):
    pq.write_table(pa.table({"text": TEXTS}), sink := io.BytesIO(), row_group_size=100, compression="none")
    data = sink.getvalue()
    hub.commits.append({"data/train-0.parquet": data, "data/test-0.jsonl": jsonl(["held out"]), "README.md": b"# Set"})
    plan = make_plan(job(REPOSITORY, tmp_path, source_options=hub.options))
    hub.fetched = 0
    build(plan=plan)
    assert (column(tmp_path, "text"), column(tmp_path, "text", split="test")) == (TEXTS, ["held out"])
    assert hub.fetched < 1.2 * len(data)
    assert len(hub.counted) < 10, hub.counted


def test_the_ranges_of_a_xet_file_cost_one_request_to_the_hub(hub):
    hub.commits.append({"a": bytes(range(100))})
    file = Location(f"{REPOSITORY}/a", hub.options)
    assert [file.read_range(start, start + 1)[0] for start in range(50)] == list(range(50))
    assert len(hub.counted) == 1


@pytest.mark.parametrize("glob", ["data/*/*.parquet", "**/*.parquet", "data/part-*"])
def test_a_glob_needs_no_listing_for_each_folder(hub, tmp_path, glob):
    hub.commits.append({f"data/part-{n:02}/a.parquet": parquet(pa.table({"text": [str(n)]})) for n in range(30)})
    assert len(list_sources(job(f"{REPOSITORY}/{glob}", tmp_path, source_options=hub.options)).files) == 30
    assert len([path for path in hub.counted if "/tree/" in path]) < 10, hub.counted

    hub.commits.append(hub.commits[0] | {"data/part-07/.hoodie/hoodie.properties": b"x"})
    with pytest.raises(ShardmillError, match="part-07 is an Apache Hudi table"):
        list_sources(job(f"{REPOSITORY}/{glob}", tmp_path, source_options=hub.options))


@pytest.mark.parametrize("source", ["some/set", "some/set/data", "set", "set@main", "set/data", "set/data/*"])
def test_text_files_beside_the_hubs_own_are_no_question(hub, tmp_path, source):
    """This is how roneneldan/TinyStories is laid out."""
    hub.commits.append(
        {
            "README.md": b"---\nlicense: cdla-sharing-1.0\n---\nStories",
            "Evaluation prompts.yaml": b"- Once",
            "Stories-train.txt": b"no",
            "Stories-valid.txt": b"no",
            "Stories_all_data.tar.gz": b"no",
            "data/train-00000-of-00001-2d5a.parquet": parquet(pa.table({"text": ["one"]})),
            "data/validation-00000-of-00001-869c.parquet": parquet(pa.table({"text": ["two"]})),
        }
    )
    built = build(f"hf://datasets/{source}", tmp_path, source_options=hub.options)
    assert {split: column(tmp_path, "text", split=split) for split in built.manifest.splits} == {
        "train": ["one"],
        "validation": ["two"],
    }
    assert not built.warnings


def test_a_build_reads_one_commit_and_the_next_build_sees_the_next(hub, tmp_path):
    options = {"source_options": hub.options, "shard_size": 100}
    hub.commits.append({"a.jsonl": jsonl(["same"]), "b.jsonl": jsonl(["old"])})
    plan = make_plan(job(f"{REPOSITORY}/*.jsonl", tmp_path, **options))
    hub.commits.append(hub.commits[0] | {"b.jsonl": jsonl(["new"]), "c.jsonl": jsonl(["more"])})
    hub.epoch += 1  # and the links that planning got have expired
    build(plan=plan)
    assert column(tmp_path, "text") == ["same", "old"]
    assert build(f"{REPOSITORY}/*.jsonl", tmp_path, **options).built == 2
    assert column(tmp_path, "text") == ["same", "new", "more"]
    build(f"{REPOSITORY}@{0:040}/b.jsonl", tmp_path / "first", **options)
    assert column(tmp_path / "first", "text") == ["old"]


@pytest.mark.parametrize("header", [{"Retry-After": 42}, {"RateLimit": '"resolvers";r=0;t=42'}])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, header):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.commits.append({"a": b"x"})
    hub.limits.append(header)
    assert (Location(f"{REPOSITORY}/a", hub.options).read(), waits) == (b"x", [42])


def test_a_dataset_that_was_uploaded_is_read_at_its_latest_version(hub, tmp_path):
    for version, texts in enumerate((["one"], ["one", "two"]), 1):
        (tmp_path / "in.jsonl").write_bytes(jsonl(texts))
        build(tmp_path / "in.jsonl", output := tmp_path / "out")
        hub.commits.append({name: (output / name).read_bytes() for name in Location(output).walk()})
        dataset = shardmill.Dataset(REPOSITORY, storage_options=hub.options)
        assert (dataset.version, dataset[version - 1]["text"]) == (version, texts[-1])


def test_mistakes_are_named(hub, tmp_path):
    hub.commits.append({"a.jsonl": jsonl(["one"])})
    for source, output, cause in (
        ("hf://datasets/some/other", tmp_path, "some/other.*credentials"),
        (f"{REPOSITORY}/b.jsonl", tmp_path, "doesn't exist"),
        (f"{REPOSITORY}/a.jsonl", f"{REPOSITORY}/out", "can only be read"),
    ):
        with pytest.raises(ShardmillError, match=f"(?s){cause}"):
            build(source, output, source_options=hub.options, output_options=hub.options)
