"""Compare with transformers, which needs tokenizers 0.x: `make test` runs this in its second environment."""

from itertools import groupby

import pytest
import transformers

import shardmill
from tests.support import chats, generated_chats, generated_tokenizers
from tests.support.building import build, column, counting, number_ids, rows, write
from tests.support.chats import chat_tokenizer

MARKED = {
    # The same templates, with the blocks from which transformers takes its masks.
    "smol": (
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "{{ '<|im_start|>' + message.role + '\\n' }}{% if message.role == 'assistant' %}{% generation %}"
        "{{ message.content }}<|im_end|>{% endgeneration %}{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}",
    ),
    "llama": (
        "{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>",
        "{%- if 'tool_calls' in m %}{% generation %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>{% endgeneration %}"
        "{% elif m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot_id|>{% endgeneration %}",
    ),
    "gemma": (
        " + m.content | trim + '<end_of_turn>\\n' }}",
        " }}{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<end_of_turn>{% endgeneration %}"
        "{% else %}{{ m.content | trim }}<end_of_turn>{% endif %}{{ '\\n' }}",
    ),
    "qwen": (
        "{%- if m.role == 'assistant' %}",
        "{%- if m.role == 'assistant' %}{% if loop.last and '</think>' not in m.content %}"
        "{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% generation %}",
        "{%- if loop.last %}",
        "{%- if loop.last and parts | length > 1 %}",
        "{%- else %}{{ m.content }}{% endif %}\n{{- '<|im_end|>\\n' }}",
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}",
    ),
}


@pytest.mark.parametrize("style", MARKED)
def test_ids_and_masks_equal_apply_chat_templates(tmp_path, gpt2, style):
    name, _ = chat_tokenizer(style, gpt2, tmp_path)
    records = [{"messages": c} for c in (*chats.PLAIN, chats.THINKING, chats.chat(" spaced ", "\n\n padded \n"))]
    records += [{"messages": chats.TOOL_USE, "tools": chats.TOOLS}] if style in ("llama", "qwen") else []
    build(write(tmp_path / "in.jsonl", records), tmp_path / "out", name, messages_column="messages")

    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    marked = theirs.chat_template
    for old, new in zip(MARKED[style][::2], MARKED[style][1::2], strict=True):
        assert old in marked
        marked = marked.replace(old, new)
    for record, row in zip(records, rows(tmp_path / "out"), strict=True):
        common = {"conversation": record["messages"], "tools": record.get("tools"), "return_dict": True}
        assert row["input_ids"] == theirs.apply_chat_template(**common)["input_ids"]
        masked = theirs.apply_chat_template(**common, chat_template=marked, return_assistant_tokens_mask=True)
        assert (row["input_ids"], row["loss_mask"]) == (masked["input_ids"], list(map(bool, masked["assistant_masks"])))


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(2, 6))
def test_generated_conversations_equal_apply_chat_templates(tmp_path, small_smol, seed):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(small_smol)
    theirs.chat_template = generated_chats.templates(["reasoning_content", "thinking"][seed % 2])
    theirs.save_pretrained(tmp_path / "tokenizer")
    drawn = [generated_chats.Drawn(f"{seed} {number}") for number in range(150)]
    source = write(tmp_path / "in.jsonl", [one.record for one in drawn])
    build(source, tmp_path / "out", str(tmp_path / "tokenizer"), messages_column="messages")

    for one, row in zip(drawn, rows(tmp_path / "out"), strict=True):
        expected = theirs.apply_chat_template(**one.arguments, return_assistant_tokens_mask=True)
        is_trained = iter(one.is_trained)
        mask = []
        for is_turn, run in groupby(expected["assistant_masks"]):
            mask += [bool(is_turn) and next(is_trained)] * len(list(run))
        assert (row["input_ids"], row["loss_mask"]) == (expected["input_ids"], mask), one.record


@pytest.mark.parametrize("seed", seeds(15, 150))
def test_generated_tokenizer_folders_give_the_ids_of_transformers(tmp_path, small_gpt2, seed):
    name = generated_tokenizers.save_tokenizer(seed, tmp_path / "tokenizer", small_gpt2)
    texts = generated_tokenizers.texts(seed)
    built = build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", name, eos="none", parse_special_tokens=True)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    expected = theirs(texts)["input_ids"]
    assert column(tmp_path / "out") == expected
    assert built.manifest.tokenizer.vocab_size == len(theirs)

    stored = (tmp_path / "out" / built.manifest.tokenizer.definition.path).parent
    assert transformers.PreTrainedTokenizerFast.from_pretrained(stored)(texts)["input_ids"] == expected


def test_a_packed_batch_has_the_loss_of_its_documents(tmp_path, numbers):
    torch = pytest.importorskip("torch")
    texts = counting([9, 3, 14, 5, 7, 2])
    built = build(write(tmp_path / "in.jsonl", texts), tmp_path / "out", numbers, pack=20)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes))
    (batch,) = shardmill.torch.StreamDataset(tmp_path / "out", batch_size=built.counts.rows)
    documents = [torch.tensor([ids]) for ids in number_ids(texts)]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    alone = total / sum(ids.numel() - 1 for ids in documents)
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(alone, rel=1e-5)
    assert model(batch["input_ids"], labels=batch["labels"]).loss.item() != pytest.approx(alone, rel=1e-3)
