"""Fine-tuning sets as they are published, with no transform."""

import json
import re

import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from tests.support import files
from tests.support.building import build, rejects, rows, write
from tests.support.chats import SMOL, chat

SYSTEM = {"role": "system", "content": "Be brief."}
PAIR = {"prompt_column": "prompt", "completion_column": "completion"}


@pytest.fixture
def built(tmp_path):
    def built(data, name="in.jsonl", **options):
        build(write(tmp_path / name, data), tmp_path / "out", SMOL, replace=True, **options)
        return rows(tmp_path / "out")

    return built


def as_advised(built, data, name):
    """Build with no options, and then with those that the error gives."""
    with pytest.raises(UsageError) as error:
        built(data, name)
    flags = re.findall(r"--([\w-]+)(?: (\w+))?", re.search(r"pass (.*?)\. ", str(error.value))[1])
    return built(data, name, **{flag.replace("-", "_"): value or True for flag, value in flags})


def test_sharegpt_with_a_system_column(built, tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    records = [{"system": text, "conversations": turns} for text in ("Be brief.", "", None)]
    plain = built([{"messages": [SYSTEM, *chat("Hi", "Hello")]}, {"messages": turns}], messages_column="messages")
    assert as_advised(built, records, "in.jsonl") == [*plain, plain[1]]
    both = [{"system": text, "messages": [SYSTEM, *turns]} for text in ("Be brief.", "Be long.")]
    assert built(both, messages_column="messages", max_rejected=1) == plain[:1]
    assert "--system-column" in rejects(tmp_path / "out")[0].reason
    assert built(both, messages_column="messages", system_column="") == 2 * plain[:1]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_conversational_completion_is_trained_and_its_prompt_is_not(built, name):
    messages = chat("One?", "1", "Two?", "2")
    records = [{"prompt": messages[:3], "completion": messages[3:]}]
    data = files.parquet(pa.Table.from_pylist(records)) if "parquet" in name else records
    assert as_advised(built, data, name) == built([{"m": messages}], messages_column="m", train_on="last")


def test_alpaca(built):
    records = [
        {
            "instruction": "Add.",
            "input": "2 and 2",
            "output": "Four",
            "system": "Be brief.",
            "history": [["Hi", "Yes"]],
        },
        {"instruction": "[1, 2]", "input": "", "output": "A list"},
    ]
    same = [[SYSTEM, *chat("Hi", "Yes", "Add.\n2 and 2", "Four")], chat("[1, 2]", "A list")]
    expected = built([{"m": messages} for messages in same], messages_column="m", train_on="last")
    assert as_advised(built, json.dumps(records, indent=2), "in.json") == expected


def test_options_for_conversations_are_not_passed_over_for_text(built):
    with pytest.raises(UsageError, match=r"--input-column applies to conversations.*--chat"):
        built([{"prompt": "a", "completion": "b", "more": "c"}], input_column="more", **PAIR)
