"""What is said to someone who fills in a form, and what a form may hold."""

import pytest
from prefect.utilities.schema_tools.validation import is_valid

from shardmill.errors import ShardmillError, UsageError
from shardmill.flows import build_dataset, run_workflow
from shardmill.options import make_job, with_field_names
from shardmill.options.secrets import without_secrets
from tests.support.building import build, write


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Raise --max-rejected, or pass --exclude.", "Raise write.max_rejected, or pass read.exclude."),
        ('There is no column "--keep". See --keep.', 'There is no column "--keep". See read.keep.'),
        (
            "line 3:\n  > run it with --workers 2\nSee --workers.",
            "line 3:\n  > run it with --workers 2\nSee run.workers.",
        ),
        ("See: shardmill inspect web --dropped --output x", "See: shardmill inspect web --dropped --output x"),
        ("It can't read /data/--keep or a--keep.", "It can't read /data/--keep or a--keep."),
    ],
)
def test_flags_become_fields_but_users_text_stays(message, expected):
    assert with_field_names(message) == expected


def test_a_rejected_record_that_holds_a_flag_is_shown_as_it_is(tmp_path, numbers):
    source = write(tmp_path / "in.jsonl", '{"text": "1"}\n{"text": try --workers 2\n')
    with pytest.raises(ShardmillError) as raised:
        build(source, tmp_path / "out", numbers)
    worded = with_field_names(str(raised.value))
    assert "try --workers 2" in worded and "--max-rejected" not in worded


def test_a_mistyped_tokenizer_is_told_to_check_its_spelling(tmp_path):
    with pytest.raises(UsageError, match="Check its spelling") as raised:
        build(write(tmp_path / "in.jsonl", ["a"]), tmp_path / "out", "openai-community/gtp2")
    assert "SentencePiece" not in str(raised.value)


SECRET = [
    {"source_options": {"secret": "hunter2"}},
    {"output_options": {"client_kwargs": {"aws_session_token": "hunter2"}}},
    {"source_options": {"token": '{"private_key": "hunter2.pem'}},
    {"sources": ["https://me:hunter2@example.org/a.jsonl"]},
    {"splits": {"test": ["https://example.org/a.jsonl?X-Amz-Signature=hunter2"]}},
    {"curate": {"decontaminate": ["https://example.org/a.jsonl?sig=hunter2"]}},
    {"run": {"cluster": {"class": "a.B", "job_script_prologue": ["export HF_TOKEN=hunter2"]}}},
]
HARMLESS = [
    {"source_options": {"config_kwargs": {"signature_version": "s3v4"}}},
    {"source_options": {"token": "/keys/reader.json"}},
    {"source_options": {"token": "anon", "anon": True}},
    {"splits": {"secrets": ["/in/secrets"]}},
    {"run": {"cluster": {"class": "a.B", "job_script_prologue": ["export HF_TOKEN=$(cat ~/.token)"]}}},
]


@pytest.mark.parametrize("fields", [*SECRET, *HARMLESS], ids=str)
def test_the_server_and_the_flow_agree_on_what_is_a_secret(fields):
    parameters = {"sources": ["/in"], "output": "/out"} | fields
    as_workflow = {"run": parameters.get("run", {}), "builds": {"tokens": {**parameters, "run": {}}}}
    for flow, given in ((build_dataset, parameters), (run_workflow, as_workflow)):
        assert is_valid(given, flow.parameters.model_dump_for_openapi()) == (fields in HARMLESS)
        assert "hunter2" not in str(without_secrets(given))
    if fields in HARMLESS:
        assert without_secrets(parameters) == parameters
        make_job(parameters)
    else:
        with pytest.raises(UsageError, match="would be recorded"):
            make_job(parameters)
