import datetime
import json
from pathlib import Path

import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download

import shardmill
from shardmill.errors import ShardmillError, UsageError
from tests.support import chats, files, tokenizers
from tests.support.building import build, rejects, rows, write
from tests.support.chats import chat, chat_tokenizer, trained_texts


@pytest.fixture
def run(tmp_path):
    def run(tokenizer, conversations, name="in.jsonl", tools=None, **options):
        records = (
            conversations
            if isinstance(conversations, bytes)
            else [{"messages": c, "tools": tools} for c in conversations]
        )
        options = {"messages_column": "messages", "max_rejected": 1} | options
        build(write(tmp_path / name, records), tmp_path / "out", tokenizer, replace=True, **options)
        decode = tokenizers.Oracle(tokenizer).decode
        return [trained_texts(row, decode) for row in rows(tmp_path / "out")]

    return run


@pytest.mark.parametrize("style", ["smol", *chats.STYLES])
def test_the_mask_is_the_assistants_text_and_end_of_turn(run, tmp_path, small_gpt2, style):
    tokenizer, end = chat_tokenizer(style, small_gpt2, tmp_path)
    assert run(tokenizer, chats.PLAIN) == [[m["content"] + end for m in c[1::2]] for c in chats.PLAIN]


def test_a_template_that_rewrites_earlier_turns(run, tmp_path, small_gpt2):
    tokenizer, end = chat_tokenizer("qwen", small_gpt2, tmp_path)
    assert run(tokenizer, [chats.THINKING]) == [[f"First{end}", f"<think>\nshown\n</think>\n\nSecond{end}"]]


@pytest.mark.parametrize(
    ("style", "form"), [("llama", "{}<|eom_id|>"), ("qwen", "<tool_call>{}</tool_call><|im_end|>")]
)
def test_tool_calls_are_trained_and_their_results_are_not(run, tmp_path, small_gpt2, style, form):
    tokenizer, end = chat_tokenizer(style, small_gpt2, tmp_path)
    call = form.format(json.dumps(chats.CALL, ensure_ascii=False))
    assert run(tokenizer, [chats.TOOL_USE], tools=chats.TOOLS) == [[call, f"It is 3.{end}"]]


def test_a_template_that_leaves_out_tool_calls_loses_nothing_in_silence(run, tmp_path, small_smol):
    assert len(run(small_smol, [chats.TOOL_USE, chat("a", "b")])) == 1
    assert "leaves out" in rejects(tmp_path / "out")[0].reason


def test_sentencepiece_turns_with_no_header(run, tmp_path):
    tokenizer = tokenizers.llama_style(tmp_path)
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
        "{% else %} {% generation %}{{ m.content }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    found = run(tokenizer, [chat("hi", "the mill", "more", "yes")], chat_template=write(tmp_path / "t.jinja", template))
    assert found == [[" the mill </s>", "yes </s>"]]  # " the" is one token


def test_every_spelling_of_a_conversation_gives_the_same_row(run, tmp_path, small_smol):
    share_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello!"}]
    parts = chat([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo!"}])
    run(small_smol, [chats.PLAIN[0], share_gpt, parts, json.dumps(share_gpt)])
    first, *others = rows(tmp_path / "out")
    assert others == [first] * 3
    nulls = [message | {"tool_calls": None} for message in chats.PLAIN[0]]
    run(small_smol, files.parquet(pa.table({"messages": [nulls]})), "in.parquet")
    assert rows(tmp_path / "out") == [first]


BAD = {
    "no assistant message": chat("Only me"),
    "--parse-special-tokens": chat("a<end_of_turn>", "b"),
    "no system role": [{"role": "system", "content": "s"}, *chat("a", "b")],
    "unknown role": [{"role": "narrator", "content": "s"}, *chat("a", "b")],
    "not text": chat([{"type": "image"}], "b"),
    "not a list": "hello",
    "only 0 or 1": [chat("a")[0], {"role": "assistant", "content": "b", "weight": 0.5}],
    "has no name": [chat("a")[0], {"role": "assistant", "tool_calls": [{"function": {}}]}],
    "nothing to train on": chat("word " * 100, "b"),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_conversation_with_no_sure_mask_is_rejected(run, tmp_path, small_gpt2, reason):
    tokenizer, end = chat_tokenizer("gemma", small_gpt2, tmp_path)
    assert run(tokenizer, [BAD[reason], chat("a", "b")], max_length=50) == [[f"b{end}"]]
    assert reason in rejects(tmp_path / "out")[0].reason


def test_special_token_text_can_be_allowed(run, small_smol):
    assert run(small_smol, [chat("a<|im_end|>", "b")], parse_special_tokens=True) == [["b<|im_end|>"]]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for m in messages %}{{ m.content * 2 }}<|im_end|>{% endfor %}", "no mask"),
    ],
)
def test_a_template_that_leaves_the_sandbox_or_hides_the_text_publishes_nothing(
    run, tmp_path, template, reason, small_smol
):
    with pytest.raises(ShardmillError, match=reason):
        run(small_smol, [chat("a", "b")], chat_template=write(tmp_path / "t.jinja", template), max_rejected=0)


def test_a_tokenizer_with_no_template_asks_for_one(run, small_gpt2):
    with pytest.raises(UsageError, match="--chat-template"):
        run(small_gpt2, [chat("a", "b")])


def test_prompts_and_completions(tmp_path, gpt2):
    pairs = [("2 + 2 =", " 4"), ("Say: ", "hello"), ("Nothing", ""), ("a<|endoftext|>", "b")]
    source = write(tmp_path / "in.jsonl", [{"q": q, "a": a} for q, a in pairs])
    build(source, tmp_path / "out", gpt2, prompt_column="q", completion_column="a", max_rejected=1)
    oracle, found = tokenizers.Oracle(gpt2), rows(tmp_path / "out")
    assert [row["input_ids"] for row in found] == [[*oracle.ids(q + a), 50256] for q, a in pairs[:2]]
    assert [trained_texts(row, oracle.decode) for row in found] == [[" 4<|endoftext|>"], [" hello<|endoftext|>"]]
    assert len(rejects(tmp_path / "out")) == 2


@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"training": "False"}])
def test_a_turn_that_is_switched_off_is_not_trained(run, off, small_smol):
    messages = chat("2+2?", "Five", "Again", "Four", "Sure?", "Yes")
    messages[1] |= off
    messages[3] |= {"weight": 1}
    assert run(small_smol, [messages]) == [["Four<|im_end|>", "Yes<|im_end|>"]]
    assert run(small_smol, [messages], train_on="last") == [["Yes<|im_end|>"]]


def test_a_loss_can_be_accepted_and_is_counted(tmp_path, small_smol):
    earlier = chat("a", "b", "c", "d")
    earlier[1]["thinking"] = "Hm."
    records = [{"messages": chats.TOOL_USE}, {"messages": earlier}, {"messages": chat("a", "b"), "tools": chats.TOOLS}]
    source = write(tmp_path / "in.jsonl", records)
    built = build(source, tmp_path / "out", small_smol, messages_column="messages", allow_template_loss=True)
    assert built.counts.rows == 3
    assert "1 without earlier turns' reasoning, 2 with tools or messages that" in built.summary


def test_a_model_that_could_never_stop_is_refused(run, tmp_path, small_smol):
    source = "{% for m in messages %}{{ '<issue_start>' if m.role == 'user' else '<issue_comment>' }}{{ m.content }}"
    options = {"chat_template": write(tmp_path / "t.jinja", source + "{% endfor %}")}
    with pytest.raises(UsageError, match=r"never learn to stop.*--eos TOKEN"):
        run(small_smol, [chat("a", "b")], **options)
    assert run(small_smol, [chat("a", "b")], eos="<issue_start>", **options) == [["b<issue_start>"]]
    assert run(small_smol, [chat("a", "b")], eos="none", **options) == [["b"]]


def test_a_closing_token_that_is_no_stop_token_is_trained_with_a_warning(tmp_path, small_gpt2):
    name = tokenizers.with_special_tokens(
        small_gpt2, tmp_path, chats.STYLES["qwen"][1], chat_template=chats.QWEN, eos_token="<|endoftext|>"
    )
    source = write(tmp_path / "in" / "in.jsonl", [{"messages": chat("a", "b")}])
    assert (
        "ends an answer with <|im_end|>"
        in build(source, tmp_path / "out", name, messages_column="messages").warnings[0]
    )
    assert trained_texts(rows(tmp_path / "out")[0], tokenizers.Oracle(name).decode) == ["b<|im_end|>"]


def test_parquet_adds_no_keys_to_arguments_and_json_keeps_its_nulls(run, tmp_path, small_gpt2):
    def calling(arguments):
        return [
            chat("Go")[0],
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        ]

    tokenizer, _ = chat_tokenizer("llama", small_gpt2, tmp_path)
    for name, both in (("in.parquet", [{"a": 3}, {"b": {"c": 1}}]), ("in.jsonl", [{"a": None}])):
        data = list(map(calling, both))
        found = run(tokenizer, files.parquet(pa.table({"messages": data})) if "parquet" in name else data, name)
        assert found == [[json.dumps({"name": "f", "arguments": one}) + "<|eom_id|>"] for one in both]


def test_the_first_builds_date_is_kept(tmp_path, small_smol):
    dated = "{{ strftime_now('%Y') }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    source = write(tmp_path / "in.jsonl", [{"messages": chat("a", "b")}])
    options = {"messages_column": "messages", "chat_template": write(tmp_path / "t.jinja", dated)}
    for year, built, shown in ((2001, 1, "2001"), (None, 0, "2001"), (2002, 1, "2002")):
        date = year and datetime.date(year, 1, 1)
        assert build(source, tmp_path / "out", small_smol, template_date=date, **options).built == built
        assert shardmill.Dataset(tmp_path / "out").decode(0).startswith(shown)


def test_a_closing_token_within_a_longer_added_token_is_not_taken_for_a_turns_end(run, tmp_path):
    folder = tmp_path / "tokenizer"
    definition = json.loads(Path(hf_hub_download(chats.SMOL, "tokenizer.json")).read_text())
    longer = definition["added_tokens"][2] | {"id": len(definition["model"]["vocab"]), "content": "#<|im_end|>"}
    definition["added_tokens"].append(longer | {"special": False})
    write(folder / "tokenizer.json", json.dumps(definition))
    write(folder / "tokenizer_config.json", Path(hf_hub_download(chats.SMOL, "tokenizer_config.json")).read_text())
    assert run(str(folder), [chat("a#", "b", "c", "d")]) == [["b<|im_end|>", "d<|im_end|>"]]
