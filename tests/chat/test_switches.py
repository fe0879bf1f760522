"""Keys on turns and on their parts that say what is trained on, and what becomes of a record with nothing left."""

import random

import pyarrow as pa
import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.tasks.build import revisions
from tests.support import files, generated_chats, tokenizers
from tests.support.building import build, rejects, rows, write
from tests.support.chats import chat, chat_tokenizer, trained_texts
from tests.together import vocabulary

END = "<|im_end|>"


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


def answering(content, **keys):
    return [{"role": "user", "content": "Go"}, {"role": "assistant", "content": content, **keys}]


def built_from(folder, tokenizer, conversations, **options):
    source = write(folder / "in.jsonl", [{"messages": messages} for messages in conversations])
    return build(source, folder / "out", tokenizer, messages_column="messages", **options)


def trained(folder, tokenizer):
    decode = tokenizers.Oracle(tokenizer).decode
    return [trained_texts(row, decode) for row in rows(folder / "out")]


@pytest.fixture
def counted(tmp_path_factory):
    """A chat tokenizer in which the word "17" has the id 17."""
    return vocabulary.save_tokenizer(tmp_path_factory.mktemp("counted"))


def test_every_trainers_switch_is_honoured_in_json_and_in_parquet(tmp_path, small_smol):
    conversations = [answering("Five", **off) + answering("Four") for off in generated_chats.OFF]
    built_from(tmp_path, small_smol, conversations)
    assert trained(tmp_path, small_smol) == [[f"Four{END}"]] * len(conversations)

    source = write(tmp_path / "in.parquet", files.parquet(pa.table({"messages": conversations})))
    build(source, tmp_path / "again", small_smol, messages_column="messages")
    assert rows(tmp_path / "again") == rows(tmp_path / "out")


@pytest.mark.parametrize("seed", range(2))
def test_generated_parts_train_just_the_words_that_are_switched_on(tmp_path, counted, seed):
    chance = random.Random(seed)
    conversations = []
    expected = []
    for _ in range(100):
        messages = []
        ids = []
        for _ in range(chance.randint(1, 3)):
            words = {word: chance.random() < 0.6 for word in chance.sample(range(1, 400), chance.randint(1, 5))}
            switches = {
                word: chance.choice(generated_chats.ON if on else generated_chats.OFF) for word, on in words.items()
            }
            messages += answering([part(f" {word} ", **keys) for word, keys in switches.items()])
            if any(words.values()):
                ids += [*(word for word, on in words.items() if on), vocabulary.END]
        conversations.append(messages)
        expected.append(ids)

    built = built_from(tmp_path, counted, conversations)
    found = [
        [i for i, on in zip(row["input_ids"], row["loss_mask"], strict=True) if on] for row in rows(tmp_path / "out")
    ]
    assert found == [ids for ids in expected if ids]
    assert built.counts.skipped == expected.count([]) > 0


def test_parts_are_found_in_a_template_that_trims_and_rewrites_reasoning(tmp_path, small_gpt2):
    tokenizer, _ = chat_tokenizer("qwen", small_gpt2, tmp_path)
    thought = [part("<think>Hm.</think>\n", train=False), part("Four")]
    stretches = [
        {"begin_offset": 0, "end_offset": 4, "train": False},
        {"begin_offset": 5, "end_offset": 9, "train": True},
    ]
    cases = [
        (answering(thought), [f"Four{END}"]),
        (answering(thought) + answering("Yes"), [f"Four{END}", f"Yes{END}"]),
        (
            answering([part("<think>So"), part(" no", weight=0), part("</think>Four")]),
            ["<think>\nSo", f"\n</think>\n\nFour{END}"],
        ),
        (answering([part("  Five", train=False), part(" Four"), part(" Six ", train=False)]), [" Four", END]),
        (answering("Five. Four", train_detail=stretches), [f" Four{END}"]),
    ]
    built_from(tmp_path, tokenizer, [messages for messages, _ in cases])
    assert trained(tmp_path, tokenizer) == [expected for _, expected in cases]


def test_a_part_of_the_reasoning_can_be_switched_off(tmp_path, small_smol):
    template = write(tmp_path / "t.jinja", generated_chats.templates("thinking")["default"])
    reasoning = [part("Five", train=False), part(" no")]
    built_from(tmp_path, small_smol, [answering("Four", reasoning=reasoning)], chat_template=template)
    assert trained(tmp_path, small_smol) == [["<think>", f" no</think>Four{END}"]]


REFUSED = {
    "loss_weight 0.5": answering("a", loss_weight=0.5),
    "loss_mask [0, 1]": answering("a", loss_mask=[0, 1]),
    "a part of a turn has weight 2": answering([part("a", weight=2)]),
    'the key "mask"': answering("a", mask=True),
    'the key "ignoreLoss"': answering([part("a", ignoreLoss=True)]),
    "asks by train": [{"role": "user", "content": "a", "train": True}, *answering("b")[1:]],
    "asks by masked": chat([part("a", masked=False)], "b"),
    "train_detail is not a list": answering("a", train_detail=[{"begin_offset": 0}]),
    "a tool call is switched off": answering("", tool_calls=[{"function": {"name": "f"}, "weight": 0}]),
    "not text": answering([{"type": "image_url", "value": "a.png"}]),
    "reasoning after its answer": answering([part("a"), {"type": "reasoning", "text": "b"}]),
}


def test_what_a_mask_cannot_express_is_rejected_and_other_keys_are_not(tmp_path, small_smol):
    harmless = answering("a", training_set="wiki", constraint=1, score=0.5)
    harmless[0] |= {"weight": 1, "loss_weight": 0.0, "masked": True}
    built_from(tmp_path, small_smol, [*REFUSED.values(), harmless], max_rejected=1)
    assert trained(tmp_path, small_smol) == [[f"a{END}"]]
    in_order = sorted(rejects(tmp_path / "out"), key=lambda reject: reject.number)
    for reason, reject in zip(REFUSED, in_order, strict=True):
        assert reason in reject.reason


def test_records_that_differ_in_a_parts_switch_are_no_duplicates(tmp_path, counted):
    same = [answering("1 2"), answering([{"type": "text", "value": "1 2"}]), answering([part("1 2", train=True)])]
    built = built_from(tmp_path, counted, [*same, answering([part("1", train=False), part(" 2")])], dedup="exact")
    assert (built.counts.rows, built.counts.dropped) == (2, 2)


def test_the_summary_says_why_records_were_skipped(tmp_path, counted):
    with pytest.raises(ShardmillError, match="1 skipped with nothing to train on and 0 rejected"):
        built_from(tmp_path, counted, [answering("1", weight=0)])
    built = built_from(tmp_path, counted, [[], answering("1", weight=0), answering("2")])
    assert "3 read, 2 skipped (1 as blank, 1 with nothing to train on), 0 rejected" in built.summary


@pytest.mark.parametrize("options", [{"prompt_column": "prompt"}, {"prompt_column": "prompt", "chat": True}, {}])
def test_a_preference_with_equal_sides_is_skipped(tmp_path, counted, options):
    # This tokenizer has no token for white space, so the second record's sides have the same ids.
    records = [{"prompt": "9 ", "chosen": "1 2", "rejected": other} for other in ("1 2", "1  2", "1 3")]
    source = write(tmp_path / "in.jsonl", records)
    built = build(source, tmp_path / "out", counted, chosen_column="chosen", rejected_column="rejected", **options)
    assert [row["rejected_input_ids"][-2] for row in rows(tmp_path / "out")] == [3]
    assert "3 read, 2 skipped with equal sides, 0 rejected" in built.summary


def test_splitting_stores_no_piece_with_nothing_to_train_on(tmp_path, counted):
    conversations = [chat("7 " * length, "1 2 3", "8 " * 20, "4") for length in range(1, 30)]
    options = {"pack": 8, "pack_overflow": "split"}
    built = built_from(tmp_path, counted, conversations, **options)
    assert all((batch["labels"] != -100).any() for batch in shardmill.Stream(tmp_path / "out", batch_size=1))

    build(tmp_path / "in.jsonl", tmp_path / "whole", counted, messages_column="messages")
    pieces = [
        (row["input_ids"][start : start + 8], row["loss_mask"][start : start + 8])
        for row in rows(tmp_path / "whole")
        for start in range(0, len(row["input_ids"]), 8)
    ]
    kept = sorted(ids for ids, mask in pieces if any(mask[1:]))
    assert sorted(stored_pieces(tmp_path / "out")) == kept
    assert f"0 rejected, 29 divided, {len(pieces) - len(kept)} of their pieces skipped with nothing" in built.summary

    build(tmp_path / "whole", tmp_path / "repacked", no_tokenize=False, **options)
    assert sorted(stored_pieces(tmp_path / "repacked")) == kept
    limited = build(tmp_path / "whole", tmp_path / "limited", no_tokenize=False, max_tokens=200, **options)
    assert 200 - 32 < limited.counts.tokens <= 200


def stored_pieces(output):
    for row in rows(output):
        ids = row["input_ids"]
        for length in row["doc_lengths"]:
            yield ids[:length]
            ids = ids[length:]


def test_an_upgrade_mends_a_dataset_that_trained_a_masked_turn(tmp_path, counted, monkeypatch):
    conversations = [answering("1", masked=True) + answering("2")]
    with monkeypatch.context() as earlier:
        earlier.setattr(revisions, "REVISION", 3)
        earlier.setattr("shardmill.chat.trained_turns.is_switched_on", lambda keys, owner: True)
        built_from(tmp_path, counted, conversations)
    assert sum(rows(tmp_path / "out")[0]["loss_mask"]) == 4
    source = tmp_path / "in.jsonl"
    build(source, tmp_path / "out", counted, messages_column="messages")
    assert sum(rows(tmp_path / "out")[0]["loss_mask"]) == 2


def test_an_empty_list_of_stretches_trains_nothing_unless_the_turn_is_switched_on(tmp_path, small_smol):
    turns = answering("Five", train_detail=[]) + answering("Four", train_detail=[], training=True)
    built_from(tmp_path, small_smol, [turns])
    assert trained(tmp_path, small_smol) == [[f"Four{END}"]]


def test_reasoning_details_are_reasoning(tmp_path, small_smol):
    details = [{"type": "reasoning.text", "text": "Hm."}, {"type": "reasoning.encrypted", "data": "x"}]
    conversations = [answering("Four", reasoning_details=details), answering("Four", reasoning_content="Hm.")]
    template = write(tmp_path / "t.jinja", generated_chats.templates("thinking")["default"])
    built_from(tmp_path, small_smol, conversations, chat_template=template)
    first, second = trained(tmp_path, small_smol)
    assert first == second and "Hm." in first[0]
