"""Fine-tuning sets as they are published, with no transform."""

import csv
import io
import json
import re
from functools import partial

import pyarrow as pa
import pytest

import shardmill
from shardmill.errors import UsageError
from shardmill.storage import Location
from shardmill.tasks.verify import verify
from tests.support import files, tokenizers
from tests.support.building import build, cli, column, counting, rejects, rows, write
from tests.support.chats import SMOL, chat, trained_texts

SYSTEM = {"role": "system", "content": "Be brief."}
PAIR = {"prompt_column": "prompt", "completion_column": "completion"}


@pytest.fixture
def built(tmp_path, small_smol):
    def built(data, name="in.jsonl", tokenizer=small_smol, **options):
        build(write(tmp_path / name, data), tmp_path / "out", tokenizer, replace=True, **options)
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
    records = [{"system": text, "conversations": turns} for text in ("Be brief.", "", None, 3)]
    plain = built([{"messages": [SYSTEM, *chat("Hi", "Hello")]}, {"messages": turns}], messages_column="messages")
    assert as_advised(built, records, "in.jsonl") == [*plain, plain[1], plain[1]]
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


ASKED, GOOD, BAD = chat("One?", "1", "Two?"), chat("", "2")[1:], chat("", "Three")[1:]
SIDES = {"chosen_column": "chosen", "rejected_column": "rejected"}


def side(row, name):
    return {key.removeprefix(f"{name}_"): value for key, value in row.items() if key.startswith(name)}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "One?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {
            "conversations": ASKED,
            "chosen": {"from": "gpt", "value": "2"},
            "rejected": {"from": "gpt", "value": "Three"},
        },
        {"prompt": ASKED, "chosen": "2", "rejected": "Three"},
    ],
)
def test_every_spelling_of_a_preference_gives_both_conversations(built, record):
    expected = built([{"m": ASKED + GOOD}, {"m": ASKED + BAD}], messages_column="m", train_on="last")
    (row,) = as_advised(built, [record], "in.jsonl")
    assert [side(row, "chosen"), side(row, "rejected")] == expected


def test_a_preference_is_rejected_whole_if_one_side_is_bad(built, tmp_path):
    built = partial(built, tokenizer=SMOL)  # max_length counts its tokens
    records = [{"prompt": "The sky is", "chosen": " blue", "rejected": text} for text in ("", " so green today", None)]
    (row,) = built(records, prompt_column="prompt", max_rejected=1, max_length=6, **SIDES)
    trained = [trained_texts(side(row, name), tokenizers.Oracle(SMOL).decode) for name in ("chosen", "rejected")]
    assert (trained, len(rejects(tmp_path / "out"))) == ([[" blue<|im_end|>"], [" so green today"]], 2)
    whole = {"chosen": "The sky is blue", "rejected": "The sky is so green today"}
    assert built([whole], max_length=6, **SIDES) == [row]
    assert built([whole | {"p": "The sky is"}], max_length=6, prompt_column="p", **SIDES) == [row]


def test_a_preference_that_truncation_makes_equal_is_rejected(built, tmp_path):
    records = [{"prompt": "The sky", "chosen": text, "rejected": " is not blue"} for text in (" is not red", " was")]
    assert len(built(records, prompt_column="prompt", max_rejected=1, max_length=4, tokenizer=SMOL, **SIDES)) == 1
    assert "leaves the sides equal" in rejects(tmp_path / "out")[0].reason


def test_a_preference_keeps_its_system_message(built):
    record = {"system": "Be brief.", "question": "Hi", "chosen": "Yes", "rejected": "No"}
    expected = built([{"m": [SYSTEM, *chat("Hi", "Yes")]}], messages_column="m")
    assert [side(row, "chosen") for row in as_advised(built, [record], "in.jsonl")] == expected
    with pytest.raises(UsageError, match=r"in.jsonl has system messages.*--chat"):
        built([record], prompt_column="question", **SIDES)
    assert len(built([record], prompt_column="question", system_column="", **SIDES)) == 1


@pytest.mark.parametrize("kind", ["input", "history", "system", "tools"])
def test_a_misspelt_column_is_refused(built, kind):
    with pytest.raises(UsageError, match=f'in.jsonl has no column "{kind[1:]}"'):
        built([{"prompt": "a", "completion": "b", kind: "c"}], chat=True, **PAIR, **{f"{kind}_column": kind[1:]})


@pytest.mark.parametrize("spelt", [json.dumps, repr])
def test_messages_in_the_cells_of_a_csv_are_a_conversation(built, tmp_path, spelt):
    messages, table = chat("It's one?", 'Say "1"\n'), io.StringIO()
    cells = [spelt(messages[:1]), spelt(messages[1:])]
    csv.writer(table).writerows([["prompt", "completion"], cells, [cells[0].replace(",", ""), cells[1]]])
    expected = built([{"m": messages}], messages_column="m")
    assert built(table.getvalue(), "in.csv", max_rejected=1, **PAIR) == expected
    assert "not valid JSON" in rejects(tmp_path / "out")[0].reason


def test_the_classes_in_a_csv_are_numbers(built):
    records = built("a,labels\nOne,0\nTwo,-1\n", "in.csv", text_column="a", keep=["labels"])
    assert [record["labels"] for record in records] == [0, -1]
    assert built("a,labels\nOne,007\n", "in.csv", text_column="a", keep=["labels"])[0]["labels"] == "007"


def test_older_and_newer_spellings_reach_the_template(built, tmp_path, small_smol):
    source = (
        "{{ tools | tojson }} {{ effort }} {% for m in messages if m.role not in ('developer', 'function') %}"
        "<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    )
    roles = ("developer", "user", "assistant", "function", "assistant")
    messages = [{"role": role, "content": str(n), "loss": n != 2} for n, role in enumerate(roles)]
    records = [
        {"m": messages, "functions": [{"name": "weigh"}], "chat_template_kwargs": {"effort": "high"}},
        {"m": chat("5", "6"), "functions": "not tools"},
    ]
    first, second = built(records, messages_column="m", chat_template=write(tmp_path / "t.jinja", source))
    decode = tokenizers.Oracle(small_smol).decode
    assert decode(first["input_ids"]).replace("<|im_start|>", "").split("<|im_end|>") == [
        '[{"type": "function", "function": {"name": "weigh"}}] high system 0',
        *("user 1", "assistant 2", "tool 3", "assistant 4", ""),
    ]
    assert trained_texts(first, decode) == ["4<|im_end|>"]
    assert decode(second["input_ids"]).startswith("null  <|im_start|>user")


@pytest.mark.parametrize(("options", "names"), [({"target_column": "b"}, ["input_ids", "labels"]), (SIDES, None)])
def test_two_sequences_are_padded_counted_shown_and_resumed(tmp_path, numbers, options, names):
    texts = counting([2, 5, 4, 1, 3, 3, 1, 2])
    pairs = zip(texts[::2], texts[1::2], strict=True)
    records = [{"text": a, "b": b, "chosen": f"99 {a}", "rejected": f"99 {b}"} for a, b in pairs]
    result = build(write(tmp_path / "in.jsonl", records), url := tmp_path / "out", numbers, eos="77", **options)
    first, second = (column(url, name) for name in names or ["chosen_input_ids", "rejected_input_ids"])
    assert (result.manifest.format_version, result.counts.tokens) == (2, sum(map(len, first + second)))
    assert verify(Location(str(url))).version == 1
    stream, resumed = (shardmill.Stream(url, 2, shuffle=False) for _ in range(2))
    batch = {name: values.tolist() for name, values in next(iter(stream)).items()}
    if names:
        assert batch == {
            "input_ids": [[1, 2, 77, 77, 77], [8, 9, 10, 11, 77]],
            "labels": [[3, 4, 5, 6, 7, 77], [12, 77, -100, -100, -100, -100]],
            "attention_mask": [[1, 1, 1, 0, 0], [1] * 5],
        }
    else:
        assert batch["chosen_input_ids"] == [[99, 1, 2, 77, 77, 77], [99, 8, 9, 10, 11, 77]]
        assert batch["rejected_attention_mask"] == [[1] * 7, [1, 1, 1, 0, 0, 0, 0]]
        labels = next(iter(shardmill.Stream(url, 2, shuffle=False, columns=["chosen_labels"])))
        assert labels["chosen_labels"].tolist() == [[-100, 1, 2, 77, -100, -100], [-100, 8, 9, 10, 11, 77]]
    resumed.load_state_dict(stream.state_dict())
    assert str(list(resumed)) == str(list(stream))
    state = write(tmp_path / "state.json", json.dumps(stream.state_dict()))
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    for command in (
        ["inspect", url, "--rows", 1],
        ["trace", url, "--state", state, "--step", 0],
        ["preview", tmp_path / "in.jsonl", "--tokenizer", numbers, "--eos", 77, *flags],
    ):
        assert "⟦3 4 5 6 7 77⟧" in cli(*command).stdout
    plain = build(tmp_path / "in.jsonl", tmp_path / "plain", numbers)
    assert plain.manifest.format_version == 1
    for misuse, message in (
        (lambda: shardmill.Stream(url, 2, 4), "Leave out seq_len"),
        (lambda: shardmill.Stream(shardmill.Mix({str(tmp_path / "plain"): 1, str(url): 1}), 2), "of one kind"),
        (lambda: build(url, tmp_path / "copy", numbers), "can't be a source"),
    ):
        with pytest.raises(UsageError, match=message):
            misuse()


def test_a_target_without_text_is_rejected(tmp_path, numbers):
    source = write(
        tmp_path / "in.jsonl", [{"text": a, "b": b} for a, b in [("1", " "), ("", "2"), ("3", "4"), ("", "")]]
    )
    counts = build(source, tmp_path / "out", numbers, target_column="b", max_rejected=1).counts
    assert (rows(tmp_path / "out"), counts.rejected, counts.skipped) == (
        [{"input_ids": [3, 0], "labels": [4, 0]}],
        2,
        1,
    )


def test_windows_keep_their_columns_and_share_a_split(tmp_path, numbers):
    records = [{"text": text, "labels": n} for n, text in enumerate(counting([7, 2] + [30] * 20))]
    source, url = write(tmp_path / "in.jsonl", records), tmp_path / "out"
    counts = build(source, url, numbers, max_length=5, stride=2, keep=["labels"]).counts
    assert column(url)[:4] == [[1, 2, 3, 4, 0], [3, 4, 5, 6, 0], [5, 6, 7, 0], [8, 9, 0]]
    assert next(iter(shardmill.Stream(url, 4, shuffle=False)))["labels"].tolist() == [0, 0, 0, 1]
    assert (counts.read, counts.divided, counts.truncated) == (22, 21, 0)
    build(source, url, numbers, max_length=5, stride=2, keep=["labels"], validation_fraction=0.5)
    build(source, tmp_path / "whole", numbers, keep=["labels"], validation_fraction=0.5)
    for split in ("train", "validation"):
        assert set(column(url, "labels", split=split)) == set(column(tmp_path / "whole", "labels", split=split))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2}, "--max-length"),
        ({"stride": 4, "max_length": 5}, "Pass less"),
        ({"pair_column": "b"}, "keep two texts apart"),
        ({"pair_column": "b", "target_column": "b"}, "alternatives"),
        ({"target_column": "b", "pack": 9}, "--pack"),
        ({"chosen_column": "b"}, "go together"),
    ],
)
def test_options_that_make_no_layout_are_refused(tmp_path, numbers, options, message):
    with pytest.raises(UsageError, match=message):
        build(write(tmp_path / "in.jsonl", [{"text": "1", "b": "2"}]), tmp_path / "out", numbers, **options)
