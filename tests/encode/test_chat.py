import json

import pyarrow as pa
import pytest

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
def test_the_mask_is_the_assistants_text_and_end_of_turn(run, tmp_path, gpt2, style):
    tokenizer, end = chat_tokenizer(style, gpt2, tmp_path)
    assert run(tokenizer, chats.PLAIN) == [[m["content"] + end for m in c[1::2]] for c in chats.PLAIN]


def test_a_template_that_rewrites_earlier_turns(run, tmp_path, gpt2):
    tokenizer, end = chat_tokenizer("qwen", gpt2, tmp_path)
    assert run(tokenizer, [chats.THINKING]) == [[f"First{end}", f"<think>\nshown\n</think>\n\nSecond{end}"]]


@pytest.mark.parametrize(
    ("style", "form"), [("llama", "{}<|eom_id|>"), ("qwen", "<tool_call>{}</tool_call><|im_end|>")]
)
def test_tool_calls_are_trained_and_their_results_are_not(run, tmp_path, gpt2, style, form):
    tokenizer, end = chat_tokenizer(style, gpt2, tmp_path)
    call = form.format(json.dumps(chats.CALL, ensure_ascii=False))
    assert run(tokenizer, [chats.TOOL_USE], tools=chats.TOOLS) == [[call, f"It is 3.{end}"]]


def test_a_template_that_leaves_out_tool_calls_loses_nothing_in_silence(run, tmp_path):
    assert len(run(chats.SMOL, [chats.TOOL_USE, chat("a", "b")])) == 1
    assert "leaves out" in rejects(tmp_path / "out")[0].reason


def test_sentencepiece_turns_with_no_header(run, tmp_path):
    tokenizer = tokenizers.llama_style(tmp_path)
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
        "{% else %} {% generation %}{{ m.content }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    found = run(tokenizer, [chat("hi", "the mill", "more", "yes")], chat_template=write(tmp_path / "t.jinja", template))
    assert found == [[" the mill </s>", "yes </s>"]]  # " the" is one token


def test_every_spelling_of_a_conversation_gives_the_same_row(run, tmp_path):
    share_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello!"}]
    parts = chat([{"type": "text", "text": "Hi"}], [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo!"}])
    run(chats.SMOL, [chats.PLAIN[0], share_gpt, parts, json.dumps(share_gpt)])
    first, *others = rows(tmp_path / "out")
    assert others == [first] * 3
    nulls = [message | {"tool_calls": None} for message in chats.PLAIN[0]]
    run(chats.SMOL, files.parquet(pa.table({"messages": [nulls]})), "in.parquet")
    assert rows(tmp_path / "out") == [first]


BAD = {
    "no assistant message": chat("Only me"),
    "--parse-special-tokens": chat("a<end_of_turn>", "b"),
    "no system role": [{"role": "system", "content": "s"}, *chat("a", "b")],
    "unknown role": [{"role": "narrator", "content": "s"}, *chat("a", "b")],
    "not text": chat([{"type": "image"}], "b"),
    "not a list": "hello",
    "nothing to train on": chat("word " * 100, "b"),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_conversation_with_no_sure_mask_is_rejected(run, tmp_path, gpt2, reason):
    tokenizer, end = chat_tokenizer("gemma", gpt2, tmp_path)
    assert run(tokenizer, [BAD[reason], chat("a", "b")], max_length=50) == [[f"b{end}"]]
    assert reason in rejects(tmp_path / "out")[0].reason


def test_special_token_text_can_be_allowed(run):
    assert run(chats.SMOL, [chat("a<|im_end|>", "b")], parse_special_tokens=True) == [["b<|im_end|>"]]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for m in messages %}{{ m.content * 2 }}{% endfor %}", "no mask"),
    ],
)
def test_a_template_that_leaves_the_sandbox_or_hides_the_text_publishes_nothing(run, tmp_path, template, reason):
    with pytest.raises(ShardmillError, match=reason):
        run(chats.SMOL, [chat("a", "b")], chat_template=write(tmp_path / "t.jinja", template), max_rejected=0)


def test_a_tokenizer_with_no_template_asks_for_one(run, gpt2):
    with pytest.raises(UsageError, match="--chat-template"):
        run(gpt2, [chat("a", "b")])


def test_prompts_and_completions(tmp_path, gpt2):
    pairs = [("2 + 2 =", " 4"), ("Say: ", "hello"), ("Nothing", ""), ("a<|endoftext|>", "b")]
    source = write(tmp_path / "in.jsonl", [{"q": q, "a": a} for q, a in pairs])
    build(source, tmp_path / "out", gpt2, prompt_column="q", completion_column="a", max_rejected=1)
    oracle, found = tokenizers.Oracle(gpt2), rows(tmp_path / "out")
    assert [row["input_ids"] for row in found] == [[*oracle.ids(q + a), 50256] for q, a in pairs[:2]]
    assert [trained_texts(row, oracle.decode) for row in found] == [[" 4<|endoftext|>"], [" hello<|endoftext|>"]]
    assert len(rejects(tmp_path / "out")) == 2
