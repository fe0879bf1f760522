"""Slips in a command, a job file or a form that must not pass for something else."""

import pytest

import shardmill
from shardmill.errors import UsageError
from shardmill.options import make_job
from shardmill.options.job_file import load_job_file
from tests.support.building import build, cli, write

BLANKS = ["", " ", "\t\n", "\u00a0", "file://"]


@pytest.mark.parametrize("blank", BLANKS)
@pytest.mark.parametrize("place", ["sources", "one of the sources", "splits", "decontaminate", "exclude"])
def test_an_empty_path_in_a_job_is_refused(tmp_path, monkeypatch, blank, place):
    monkeypatch.chdir(write(tmp_path / "work/private.jsonl", ["secret"]).parent)
    source = str(write(tmp_path / "in.jsonl", ["public"]))
    options = {
        "sources": {"sources": blank},
        "one of the sources": {"sources": [source, blank]},
        "splits": {"sources": source, "splits": {"test": [blank]}},
        "decontaminate": {"sources": source, "decontaminate": [blank]},
        "exclude": {"sources": source, "exclude": [blank]},
    }[place]
    with pytest.raises(UsageError, match="empty"):
        build(output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("line", ["sources: ' '", "sources: [a, '']", "splits: {test: ' '}", "read: {exclude: ' '}"])
def test_an_empty_path_in_a_job_file_is_not_that_files_folder(tmp_path, line):
    job_file = load_job_file(write(tmp_path / "job.yaml", line))
    with pytest.raises(UsageError, match="empty"):
        make_job({"sources": "a"} | job_file.parameters)


def test_white_space_around_a_job_files_paths_changes_nothing(tmp_path):
    job_file = load_job_file(write(tmp_path / "job.yaml", "sources: [' a ', ' /b']\noutput: ' '"))
    job = make_job(job_file.parameters)
    assert (job.sources, job.output) == ([str(tmp_path / "a"), "/b"], "")


@pytest.mark.parametrize(
    "arguments",
    [["export", ".", "--to", "bin", "--output", ""], ["gc", " ", "--yes"], ["verify", ""], ["inspect", ""]],
)
def test_no_command_takes_an_empty_path_for_the_working_folder(tmp_path, numbers, arguments):
    build(write(tmp_path / "in.jsonl", ["1 2"]), tmp_path / "out", numbers)
    files = sorted(tmp_path.rglob("*"))
    assert "a path is empty" in cli(*arguments, cwd=tmp_path / "out", status=2).stderr
    assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("open_it", [shardmill.Dataset, lambda url: shardmill.Stream(url, batch_size=1)])
def test_nor_does_the_reader(tmp_path, monkeypatch, open_it):
    build(write(tmp_path / "in.jsonl", ["a"]), tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    with pytest.raises(UsageError, match="a path is empty"):
        open_it("")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "curate:\n  decontaminate: t.jsonl\nsources: a\ncurate:\n  dedup: exact",
            '"curate" is given twice, in lines 1 and 4',
        ),
        ("read:\n  exclude: a\n  'exclude': b", '"exclude" is given twice, in lines 2 and 3'),
        ("splits: {test: a, test: b}", '"test" is given twice'),
    ],
)
def test_a_key_that_a_job_file_has_twice_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=f"job.yaml .*{message}"):
        load_job_file(write(tmp_path / "job.yaml", text))


def test_a_merged_key_may_be_overridden(tmp_path):
    text = "source_options: &store {anon: true, profile: a}\noutput_options: {<<: *store, profile: b}"
    parameters = load_job_file(write(tmp_path / "job.yaml", text)).parameters
    assert parameters["output_options"] == {"anon": True, "profile": "b"}
