"""The commands that start no flow, and the mistakes that are caught before one would."""

import gzip
import json
import shutil
from functools import partial

import pytest
from click.testing import CliRunner

import shardmill
from shardmill.cli import cli as commands
from shardmill.errors import UsageError
from tests.support import chats
from tests.support.building import build, cli, counting, jsonl, number_ids, write

TEXTS = counting([3, 2, 4])


def run(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False).stdout


def objects(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").splitlines()]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", [{"text": text, "id": number} for number, text in enumerate(TEXTS)])


def test_preview_prints_the_output_columns_and_the_text_and_writes_nothing(source, tmp_path, numbers):
    found = objects(
        "preview", source, "--tokenizer", numbers, "--keep", "id", "--rows", 2, "--output", tmp_path / "out"
    )
    assert found == [{"input_ids": ids, "id": n, "text": TEXTS[n]} for n, ids in enumerate(number_ids(TEXTS[:2]))]
    assert list(tmp_path.iterdir()) == [source]


def test_preview_and_inspect_mark_the_trained_part_and_disarm_escape_codes(tmp_path):
    source = write(tmp_path / "in.jsonl", [{"m": chats.chat("\x1b[2JHi", "Hello!")}])
    build(source, tmp_path / "out", chats.SMOL, messages_column="m")
    shown = run("preview", source, "--tokenizer", chats.SMOL, "--messages-column", "m")
    assert "assistant\\n⟦Hello!<|im_end|>⟧" in shown
    assert "\\x1b[2JHi" in shown
    assert run("inspect", tmp_path / "out", "--rows", 1) == shown


def test_inspect(place, tmp_path, numbers):
    build(write(tmp_path / "in.jsonl", jsonl(TEXTS) + b"oops\n"), place, numbers, max_rejected=1, shard_size=40)
    assert "3 rows, 12 tokens" in run("inspect", place)
    assert json.loads(run("inspect", place, "--json"))["splits"]["train"]["tokens"] == 12
    assert run("inspect", place, "--files").splitlines() == shardmill.Dataset(place.url).files
    assert objects("inspect", place, "--rows", 9) == [{"input_ids": ids} for ids in number_ids(TEXTS)]
    assert [reject["content"] for reject in objects("inspect", place, "--rejects")] == ["oops"]


@pytest.mark.parametrize("store", [bytes, partial(gzip.compress, compresslevel=1)])
def test_a_dry_run_estimates_and_writes_nothing(tmp_path, numbers, store):
    source = write(tmp_path / "in/a.jsonl", store(jsonl(counting([50] * 400) * 60)))
    arguments = ("build", source.parent, "--output", tmp_path / "out", "--tokenizer", numbers, "--dry-run")
    (guess,) = objects(*arguments)
    assert not (tmp_path / "out").exists()
    split = build(source.parent, tmp_path / "out", numbers).manifest.splits["train"]
    assert guess["estimated_tokens"] == pytest.approx(split.tokens, rel=0.1)
    assert (guess["files"], guess["shards"], guess["shards_reused"]) == (1, 1, 0)
    assert "0 to build, 1 to reuse" in run(*arguments)


def test_a_job_files_paths_start_at_its_folder_and_flags_override_it(source, tmp_path, numbers):
    shutil.copytree(numbers, tmp_path / "tok")
    job = write(tmp_path / "job.yaml", "sources: [in.jsonl]\ntokenizer: tok\nencode: {eos: none, max_length: 2}\n")
    assert objects("preview", "--config", job)[0]["input_ids"] == [1, 2]
    assert objects("preview", "--config", job, "--eos", "9")[0]["input_ids"] == [1, 9]
    with pytest.raises(UsageError, match=r"Use read\.text_column"):
        run("preview", "--config", write(job, "sources: [in.jsonl]\ntokenizer: tok\ntext_column: body\n"))


@pytest.mark.parametrize(
    ("field", "flags", "place"),
    [
        ("read: {exclude: [x.jsonl]}", ["--exclude", "y.jsonl"], "read.exclude"),
        ("read: {exclude: [x.jsonl]}", ["--exclude", "y.jsonl", "--exclude", "x.jsonl"], None),
        ("read: {keep: absent}", ["--keep", "id"], "read.keep"),
        ("read: {keep: [id]}", ["--keep", "text,id"], None),
        ("output_options: {anon: true}", ["--output-option", "region=a"], "output_options"),
        ("read: {seed: 1}", ["--seed", "2", "--keep", "id"], None),
    ],
)
def test_a_flag_that_drops_some_of_a_job_files_list_says_so(source, tmp_path, field, flags, place):
    job = write(tmp_path / "job.yaml", f"sources: [in.jsonl]\n{field}\n")
    done = CliRunner().invoke(commands, ["preview", "--config", str(job), "--no-tokenize", *flags])
    assert done.exit_code == 0
    said = [line.partition(". To keep")[0] for line in done.stderr.splitlines() if "replaces" in line]
    assert said == ([f"warning: {flags[0]} replaces all of the job file's {place}"] if place else [])


def test_verify_exits_1_and_gc_waits_for_yes(source, tmp_path, numbers):
    output = tmp_path / "out"
    build(source, output, numbers, eos="none")
    build(source, output, numbers)
    assert "Would remove" in run("gc", output, "--keep-versions", 1)
    assert "is whole" in run("verify", output, "--version", 1)
    assert "Removed" in run("gc", output, "--keep-versions", 1, "--yes")
    (file,) = (output / "data/train").iterdir()
    file.unlink()
    assert f"{file} is missing" in cli("verify", output, status=1).stderr


MISTAKES = {
    "doesn't exist": (2, {"source": "absent.jsonl"}),
    "matches no file": (2, {"source": "*.csv"}),
    "Its columns: text, id": (2, {"--text-column": "body"}),
    "the Hub has no model of that name": (2, {"--tokenizer": "openai-community/no-such-tokenizer"}),
    "is too small": (2, {"--worker-memory": "100MiB"}),
    "of 512 B is too small": (2, {"--worker-memory": "512"}),
    "--workers: Input should be greater than or equal to 1, not 0.": (2, {"--workers": "0"}),
    "--worker-memory: 'lots' is not a size": (2, {"--worker-memory": "lots"}),
    "looks like a secret": (2, {"--output-option": "secret=hunter2"}),
    "holds a password": (2, {"--output": "s3://me:hunter2@bucket/out"}),
    "can't write": (1, {"--output": "in.jsonl/out"}),
    "bucket does not exist": (1, {"--output": "s3://no-such-bucket/out"}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_message_before_anything_starts(source, tmp_path, numbers, s3, message):
    status, changes = MISTAKES[message]
    flags = {"source": source, "--output": "out", "--tokenizer": numbers} | changes
    arguments = [flags.pop("source"), *(part for pair in flags.items() for part in pair)]
    done = cli("build", *arguments, cwd=tmp_path, status=status, env={"PREFECT_HOME": str(tmp_path / "prefect")})
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert "hunter2" not in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert list(tmp_path.iterdir()) == [source]
