"""Columns of Arrow's JSON type give what JSON Lines gives. tests/trainers compares them with `datasets` itself."""

import json

import pyarrow as pa
import pytest

from shardmill.sources.formats import columnar
from shardmill.tasks.build import revisions
from tests.support.building import build, column, rejects, rows, write
from tests.support.chats import QWEN
from tests.support.files import parquet


def stored_as_json(values):
    return pa.array([json.dumps(value) for value in values], pa.json_())


def both_ways(tmp_path, table, records, *arguments, **options):
    """Build from the table and from the same records in JSON Lines. Return the rows, and the reasons for rejects."""
    results = []
    for name, content in {"in.parquet": parquet(table), "in.jsonl": records}.items():
        output = tmp_path / f"{name}-out"
        build(write(tmp_path / name, content), output, *arguments, max_rejected=1, **options)
        results.append((rows(output), [reject.position.split()[1] for reject in rejects(output)]))
    assert results[0] == results[1]
    return results[0]


def test_a_number_among_completions_is_what_it_is_in_json_lines(tmp_path, small_smol):
    completions = ['Yes.\nIt is "open".', 42, "a\\b"]
    records = [{"prompt": "Well?", "completion": completion} for completion in completions]
    table = pa.table({"prompt": ["Well?"] * 3, "completion": stored_as_json(completions)})
    stored, _ = both_ways(tmp_path, table, records, small_smol, prompt_column="prompt", completion_column="completion")
    assert len(stored) >= 2


def test_a_null_in_json_stays_while_a_structs_absent_fields_go(tmp_path, small_smol):
    arguments = {"city": "Ulm", "unit": None}
    call = {"function": {"name": "weather", "arguments": arguments}}
    turns = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    def messages_type(of_arguments):
        calls = pa.list_(pa.struct({"function": pa.struct({"name": pa.string(), "arguments": of_arguments})}))
        return pa.list_(pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": calls}))

    stored_call = {"function": {"name": "weather", "arguments": json.dumps(arguments)}}
    as_text = pa.array([[turns[0], turns[1] | {"tool_calls": [stored_call]}]], messages_type(pa.string()))
    table = pa.table({"messages": as_text.cast(messages_type(pa.json_()))})
    options = {"messages_column": "messages", "chat_template": str(write(tmp_path / "chat.jinja", QWEN))}
    stored, _ = both_ways(tmp_path, table, [{"messages": turns}], small_smol, **options)
    assert len(stored) == 1


def test_a_dotted_name_reaches_into_json(tmp_path, numbers):
    metas = [{"body": "1 2"}, {"other": "3"}, {"body": "4"}]
    table = pa.table({"meta": stored_as_json(metas)})
    stored, rejected = both_ways(tmp_path, table, [{"meta": meta} for meta in metas], numbers, text_column="meta.body")
    assert ([row["input_ids"] for row in stored], rejected) == ([[1, 2, 0], [4, 0]], ["2"])


def test_bad_json_costs_only_its_record(read):
    texts = pa.array(['"one"', "{oops", "[" * 5000, r'"lone \ud800"', "NaN"], pa.json_())
    result = read("a.parquet", parquet(pa.table({"text": texts})))
    assert result.texts == ["one", "lone \ufffd", "NaN"]
    assert [reject.reason[:24] for reject in result.rejects] == ['"text" is not valid JSON', '"text" is nested too dee']


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather"])
def test_an_upgrade_builds_again_only_the_files_with_json(place, tmp_path, monkeypatch, suffix):
    for name, texts in {"json": stored_as_json(["a"]), "plain": ["b"]}.items():
        table = pa.table({"text": texts})
        sink = pa.BufferOutputStream()
        with (pa.ipc.new_stream if suffix == "arrow" else pa.ipc.new_file)(sink, table.schema) as writer:
            writer.write(table)
        write(place / f"{name}.{suffix}", parquet(table) if suffix == "parquet" else sink.getvalue().to_pybytes())
    arguments = ([place / f"json.{suffix}", place / f"plain.{suffix}"], tmp_path / "out")
    with monkeypatch.context() as earlier:
        earlier.setattr(revisions, "REVISION", 3)
        earlier.setattr(columnar, "has_json", lambda kind: False)
        build(*arguments)
    assert column(tmp_path / "out", "text") == ['"a"', "b"]

    assert any("1 to build" in note for note in build(*arguments).notes)
    assert column(tmp_path / "out", "text") == ["a", "b"]
