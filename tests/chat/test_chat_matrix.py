import json
from itertools import groupby

import pytest

from tests.support import tokenizers
from tests.support.building import build, rejects, rows, write
from tests.support.chat_matrix import SHAPES, STYLES, TOKENS, expected, unmarked, with_text_arguments


def shown(row, decode):
    runs = groupby(zip(row["input_ids"], row["loss_mask"], strict=True), lambda pair: pair[1])
    return "".join(("⟦{}⟧" if trained else "{}").format(decode([token for token, _ in run])) for trained, run in runs)


@pytest.mark.parametrize("name", STYLES)
def test_every_conversation_is_right_or_rejected_with_the_reason(tmp_path, small_gpt2, name):
    style = STYLES[name]
    tokenizer = tokenizers.with_special_tokens(
        small_gpt2, tmp_path, TOKENS, chat_template=unmarked(style.source), eos_token="</s>"
    )
    oracle = tokenizers.Oracle(tokenizer)
    stops = [oracle.ids(token, parse_special=True)[0] for token in style.stops]
    write(tmp_path / "generation_config.json", json.dumps({"eos_token_id": stops}))
    records = [
        {"shape": shape, "messages": form(SHAPES[shape])} for form in (list, with_text_arguments) for shape in SHAPES
    ]
    source = write(tmp_path / "in" / "in.jsonl", records)
    build(source, tmp_path / "out", tokenizer, messages_column="messages", keep=["shape"], max_rejected=1)

    reasons = [(records[int(one.position.split()[1]) - 1]["shape"], one.reason) for one in rejects(tmp_path / "out")]
    assert [(shape, why) for shape, why in reasons if f" {style.rejects.get(shape)} (" not in why] == []
    right = [(shape, expected(style, SHAPES[shape])) for shape in SHAPES if shape not in style.rejects]
    found = rows(tmp_path / "out")
    assert [(row["shape"], shown(row, oracle.decode)) for row in found] == 2 * right
    assert [row["input_ids"] for row in found] == 2 * [oracle.ids(unmarked(text), True) for _, text in right]
