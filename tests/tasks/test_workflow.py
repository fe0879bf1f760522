"""Workflows, run in this process. tests/flows/test_workflow.py runs them on Prefect and Dask."""

import gzip
import json
from itertools import permutations

import numpy as np
import pytest
import yaml

from shardmill.errors import ShardmillError, UsageError
from shardmill.format.manifest import list_versions
from shardmill.options.job_file import load_job_file
from shardmill.options.workflow import make_workflow
from shardmill.storage import Location
from shardmill.tasks.workflow.protocol import NodeRunner, run_nodes
from shardmill.tasks.workflow.rehearsal import check_workflow
from tests.support.building import ROOT, build, column, counting, jsonl, number_ids, write
from tests.support.looking import asked, shown

TEXTS = counting([7] * 30)
AS_TEXT = {"no_tokenize": True}


@pytest.fixture
def chain(tmp_path, numbers):
    """The fields of a job file that takes a folder with a duplicate to text, to clean text, to tokens and to a file."""
    write(tmp_path / "raw/a.jsonl", [*TEXTS[:20], TEXTS[0]])
    builds = {
        "tokens": {"sources": "sets/clean", "output": "sets/tokens", "tokenizer": numbers},
        "clean": {"sources": "sets/text/", "output": "sets/clean", "curate": {"dedup": "exact"}, "encode": AS_TEXT},
        "text": {"sources": "raw", "output": "sets/text", "encode": AS_TEXT},
    }
    fields = {"builds": builds, "exports": {"flat": {"dataset": "sets/tokens", "output": "flat", "to": "bin"}}}
    return json.loads(json.dumps(fields))  # No two builds share a dict.


@pytest.fixture
def save(tmp_path):
    return lambda fields: write(tmp_path / "job.yaml", yaml.safe_dump(fields, sort_keys=False))


def load(path):
    return make_workflow(load_job_file(path).parameters)


def run(path, runner=None):
    workflow = load(path)
    check_workflow(workflow)
    return run_nodes(workflow, runner or NodeRunner())


def exported(folder):
    return np.fromfile(folder / "train.bin", "<u2").tolist()


def flat_ids(texts):
    return [token for row in number_ids(texts) for token in row]


def versions(tmp_path):
    return [list_versions(Location(tmp_path / "sets" / name)) for name in ("text", "clean", "tokens")]


def test_the_order_follows_from_outputs_and_sources(chain, save):
    for names in permutations(chain["builds"]):
        nodes = load(save(chain | {"builds": {name: chain["builds"][name] for name in names}})).nodes
        order = [(node.name, *node.upstream) for node in nodes]
        assert order == [("text",), ("clean", "text"), ("tokens", "clean"), ("flat", "tokens")]


def test_only_what_has_changed_is_done_again_and_the_export_follows(chain, save, tmp_path):
    path = save(chain)
    assert run(path).has_written
    assert exported(tmp_path / "flat") == flat_ids(TEXTS[:20])
    assert not run(path).has_written
    assert versions(tmp_path) == [[1], [1], [1]]

    write(tmp_path / "raw/b.jsonl", TEXTS[20:])
    assert run(path).plain_results()["text"].shards_built == 1
    assert exported(tmp_path / "flat") == flat_ids(TEXTS)

    chain["builds"]["tokens"]["encode"] = {"eos": "none"}
    run(save(chain)).raise_if_failed()
    assert versions(tmp_path) == [[1, 2], [1, 2], [1, 2, 3]]


def test_each_reads_the_version_that_the_one_before_it_published(chain, save, tmp_path):
    class Overtaken(NodeRunner):
        """Someone else publishes other rows in each dataset, just after the workflow has."""

        def run(self, node, job):
            result = super().run(node, job)
            if node.name in chain["builds"]:
                other = write(tmp_path / "other.jsonl", ["999"])
                build(other, job.output, job.tokenizer, replace=True)
            return result

    run(save(chain), Overtaken()).raise_if_failed()
    assert versions(tmp_path) == [[1, 2]] * 3
    assert exported(tmp_path / "flat") == flat_ids(TEXTS[:20])


def test_an_export_never_replaces_that_of_another_dataset_unasked(chain, save, tmp_path, numbers):
    run(save(chain))
    build(write(tmp_path / "other.jsonl", ["999"]), tmp_path / "other", numbers)
    with pytest.raises(ShardmillError, match=r"the export flat: .*replace"):
        run(save({"exports": {"flat": {"dataset": "other", "output": "flat", "to": "bin"}}}))
    assert exported(tmp_path / "flat") == flat_ids(TEXTS[:20])


def test_a_failure_stops_what_depends_on_it_and_the_other_branches_finish(chain, save, tmp_path, numbers):
    write(tmp_path / "raw/cut.jsonl.gz", gzip.compress(jsonl(counting([7] * 50_000)))[:-9])
    chain["builds"]["aside"] = {"sources": "raw/a.jsonl", "output": "sets/aside", "tokenizer": numbers}
    finished = run(save(chain))
    assert (list(finished.errors), list(finished.results)) == (["text"], ["aside"])
    assert list(finished.skipped) == ["clean", "tokens", "flat"]
    assert len(column(tmp_path / "sets/aside")) == 21
    with pytest.raises(ShardmillError, match=r"(?s)the build text failed: .*cut\.jsonl\.gz.*read\.exclude"):
        finished.raise_if_failed()


MISTAKES = {
    "a cycle": ("text", {"sources": "sets/tokens"}, "cycle: .*tokens feeds text"),
    "its own output": ("text", {"sources": "sets/text"}, "cycle: text feeds text"),
    "one output": ("clean", {"output": "sets/tokens"}, "both write within"),
    "nested outputs": ("flat", {"output": "sets/tokens/flat"}, "both write within"),
    "a folder of outputs": ("text", {"sources": "sets"}, "overlaps"),
    "files of an output": ("tokens", {"sources": "sets/clean/data/**/*.parquet"}, "overlaps"),
    "an option": ("tokens", {"encode": {"pak": 8}}, r"builds\.tokens: encode\.pak is not an option\. Use encode\.pack"),
    "no output": ("flat", {"output": None}, r"exports\.flat: output is needed"),
    "run within": ("clean", {"run": {"workers": 1}}, "Move run: to the top"),
    "a source": ("text", {"sources": "rwa"}, "the build text: .*rwa"),
    "a tokenizer": ("tokens", {"tokenizer": "./absent.json"}, r"the build tokens: .*absent\.json"),
    "a column to come": ("tokens", {"read": {"keep": ["url"]}}, r"the build tokens: \S*sets/clean has no .*url"),
    "an export of text": ("flat", {"dataset": "sets/clean"}, r"the export flat: .*sets/clean"),
    "a trainer's files": ("text", {"sources": "flat"}, "only a trainer can"),
    "a secret": ("clean", {"source_options": {"secret": "hunter2"}}, "looks like a secret"),
}


@pytest.mark.parametrize(("name", "change", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_any_part_shows_before_any_work(chain, save, tmp_path, name, change, message):
    (chain["builds"] | chain["exports"])[name].update(change)
    with pytest.raises(ShardmillError, match=message) as raised:
        shown("run", save(chain))
    assert not (tmp_path / "sets").exists()
    assert "hunter2" not in str(raised.value)
    assert "shardmill-" not in str(raised.value).replace(str(tmp_path), ""), "It names a stand-in's folder."


def test_the_mistakes_of_all_parts_are_listed_together(chain, save):
    chain["builds"]["text"]["encode"]["pak"] = 8
    chain["exports"]["flat"]["to"] = "megatorn"
    with pytest.raises(UsageError, match=r"builds\.text: .*\nexports\.flat: to: .*'megatron'"):
        load(save(chain))


def test_a_dry_run_says_what_each_would_do_and_writes_nothing(chain, save, tmp_path):
    path = save(chain)
    lines = shown("run", path, "--dry-run").splitlines()
    assert lines[0].startswith("text    would build 1 of 1 shard") and lines[0].endswith("publish version 1")
    assert lines[1:] == [
        "clean   would build what is new in text",
        "tokens  would build what is new in clean",
        "flat    would export the next version of tokens",
        "Nothing was written.",
    ]
    assert sorted(child.name for child in tmp_path.iterdir()) == ["job.yaml", "raw"]

    run(path)
    chain["builds"]["tokens"]["encode"] = {"eos": "none"}
    (forecasts,) = asked("run", save(chain), "--dry-run")
    assert [forecast["is_up_to_date"] for forecast in forecasts.values()] == [True, True, False, False]


def test_a_version_that_is_named_is_read_whatever_is_published_later(chain, save, tmp_path):
    run(save(chain))
    write(tmp_path / "raw/b.jsonl", TEXTS[20:])
    chain["builds"]["tokens"]["sources"] = "sets/clean@1"
    run(save(chain)).raise_if_failed()
    assert versions(tmp_path) == [[1, 2], [1, 2], [1]]


def test_a_workflow_keeps_its_meaning_as_a_deployments_parameters(chain, save):
    workflow = load(save(chain | {"run": {"workers": 3}}))
    assert make_workflow(json.loads(json.dumps(workflow.as_parameters()))) == workflow


def test_a_build_reads_an_export_with_its_splits(chain, save, tmp_path):
    chain["builds"]["text"]["splits"] = {"held": str(write(tmp_path / "held.jsonl", TEXTS[25:]))}
    chain["exports"]["plain"] = {"dataset": "sets/clean", "output": "plain", "to": "parquet"}
    chain["builds"]["tokens"]["sources"] = "plain"
    run(save(chain)).raise_if_failed()
    assert column(tmp_path / "sets/tokens") == number_ids(TEXTS[:20])
    assert column(tmp_path / "sets/tokens", split="held") == number_ids(TEXTS[25:])
    assert not run(save(chain)).has_written

    claim = tmp_path / "plain/export.json"
    write(claim, json.dumps(json.loads(claim.read_text()) | {"is_complete": False}))
    with pytest.raises(UsageError, match="isn't complete"):
        build(tmp_path / "plain", tmp_path / "other")


def test_another_tools_export_json_is_data(tmp_path, numbers):
    write(tmp_path / "in/export.json", json.dumps([{"text": text} for text in TEXTS]))
    build(tmp_path / "in", tmp_path / "out", numbers)
    assert column(tmp_path / "out") == number_ids(TEXTS)


def test_a_dataset_that_shrinks_stops_the_next_build_unless_that_is_meant(chain, save, tmp_path):
    write(tmp_path / "raw/b.jsonl", counting([7] * 3000))
    run(save(chain))
    chain["builds"]["clean"]["read"] = {"sample": 0.05}
    with pytest.raises(ShardmillError, match=r"the build tokens failed: .*write\.replace"):
        run(save(chain)).raise_if_failed()
    assert "tokens  would build" in shown("run", save(chain), "--dry-run", "--replace")


def test_names_and_times_are_read_as_they_were_typed(tmp_path):
    text = """
builds:
  no: &first {sources: raw, output: a, encode: {no_tokenize: yes}}
  2024: {<<: *first, output: b}
run: {workers: 1, cluster: {class: dask_jobqueue.SLURMCluster, walltime: 12:00:00}}
"""
    workflow = load(write(tmp_path / "job.yaml", text))
    assert [node.name for node in workflow.nodes] == ["no", "2024"]
    assert workflow.run.cluster["walltime"] == "12:00:00"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokenizer": "gpt2"}, "Put that into each build"),
        ({"cron": "every night"}, "every night"),
        ({"run": {"cluster": {"class": "dask_jobqueue.SLURMCluster"}}}, r"Set run\.workers"),
    ],
)
def test_a_mistake_at_the_top_of_the_file_shows_in_a_dry_run(chain, save, fields, message):
    with pytest.raises(UsageError, match=message):
        shown("run", save(chain | fields), "--dry-run")


def test_the_shipped_workflow_is_in_order():
    assert [node.name for node in load(ROOT / "deployments/jobs/workflow.yaml").nodes] == [
        *("text", "clean", "tokens", "megatron")
    ]
