"""Make the architecture page's three edits to a copy of the source, and use the new stage as a user would."""

import json
import re
import shutil
import textwrap

import pytest

from tests.support.building import ROOT, cli, rows, write

WEIGHTS = {"1": 1.0, "2": 0.5, "9": -2.0}
TEXTS = ["1 2", "9 9 1", "1 2", "2 3", "9"]
JOB = "sources: in.jsonl\noutput: out\ntokenizer: {tokenizer}\ncurate: {{tone_model: weights.json, dedup: exact}}\n"


def insert_after(path, anchor, lines, indent="    "):
    source = path.read_text()
    end_of_line = source.index("\n", source.index(anchor)) + 1
    path.write_text(source[:end_of_line] + textwrap.indent(lines, indent) + source[end_of_line:])


@pytest.fixture(scope="module")
def shardmill(tmp_path_factory):
    """Return a function that runs the command of the edited source."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Adding a stage")[1].split("\n## ")[0]
    options, stage = re.findall(r"(?s)```py\n(.*?)```", section)
    (listing,) = re.findall(r"(?m)^\+ +(.*\n)", section)
    package = tmp_path_factory.mktemp("edited") / "shardmill"
    shutil.copytree(ROOT / "shardmill", package)

    insert_after(package / "options/curate.py", "import difflib", "from shardmill.options.declare import Path\n", "")
    insert_after(package / "options/curate.py", "    dedup: ", options)
    (package / "pipeline/stages/tone.py").write_text(stage)
    insert_after(package / "pipeline/stages/__init__.py", "    tokenized,", "tone,\n")
    insert_after(package / "pipeline/stages/__init__.py", "dedup.Dedup,", listing)
    return lambda *arguments, **more: cli(*arguments, env={"PYTHONPATH": str(package.parent)}, **more)


@pytest.fixture
def job(tmp_path, numbers):
    """Return a job file whose paths are relative. The commands run in another folder."""
    write(tmp_path / "in.jsonl", TEXTS)
    write(tmp_path / "weights.json", json.dumps(WEIGHTS))
    return write(tmp_path / "job.yaml", JOB.format(tokenizer=numbers))


@pytest.mark.slow
def test_it_scores_drops_and_has_its_place_in_the_funnel_the_inventory_and_the_key(shardmill, job, tmp_path):
    out = tmp_path / "out"
    summary = shardmill("build", "--config", job, "--workers", 1).stdout
    assert rows(out) == [{"input_ids": [1, 2, 0], "tone": 1.5}, {"input_ids": [2, 3, 0], "tone": 0.5}]
    assert re.search(r"\ndedup +5 +4 .*\n.*\ntone +4 +2 .*\n  too_negative +-2 ", summary)
    dropped = [json.loads(line) for line in shardmill("inspect", out, "--dropped", "--json").stdout.splitlines()]
    assert sorted(example["content"] for example in dropped if example["stage"] == "tone") == ["9", "9 9 1"]

    shardmill("gc", out, "--yes")
    (stored_model,) = (out / "assets").iterdir()
    assert json.loads(stored_model.read_text()) == WEIGHTS
    stored_model.write_text("{}")
    assert stored_model.name in shardmill("verify", out, status=1).stderr

    def shards_reused(*flags):
        return json.loads(shardmill("build", "--config", job, "--dry-run", "--json", *flags).stdout)["shards_reused"]

    assert shards_reused("--tone-model", shutil.copy(tmp_path / "weights.json", tmp_path / "moved.json")) == 1
    assert shards_reused("--min-tone", 1) == 0
    write(tmp_path / "weights.json", json.dumps(WEIGHTS | {"3": -1}))
    assert shards_reused() == 0


def test_its_advice_is_given_when_it_drops_everything(shardmill, job):
    error = shardmill("preview", "--config", job, "--min-tone", 5, status=1).stderr
    assert "--tone-model dropped 4 of 4 documents, most often as too_negative. Lower --min-tone" in error


def test_its_model_counts_towards_a_workers_memory(shardmill, job, tmp_path):
    shardmill("preview", "--config", job, "--worker-memory", "400MiB")
    write(tmp_path / "weights.json", json.dumps(WEIGHTS) + " " * 10 * 2**20)
    assert "is too small" in shardmill("preview", "--config", job, "--worker-memory", "400MiB", status=2).stderr


def test_a_missing_model_is_named(shardmill, job):
    error = shardmill("preview", "--config", job, "--tone-model", "absent.json", status=2).stderr
    assert "--tone-model absent.json: there is no such file" in error
