"""The short cut for plain conversations must find what the rendering with marks finds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.chat.probing import learn_style
from shardmill.chat.skeletons import Skeletons
from shardmill.chat.spans import SpanFinder
from shardmill.chat.template import ChatTemplate
from tests.support import chat_matrix, chats
from tests.support.chat_matrix import TOKENS, unmarked

IM_TOKENS = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"]
TEMPLATES = {name: (unmarked(style.source), style.stops) for name, style in chat_matrix.STYLES.items()}
TEMPLATES |= {name: (getattr(chats, name), IM_TOKENS[1:]) for name in ("LLAMA", "GEMMA", "QWEN")}

pieces = st.sampled_from(
    ["mill", "Привет", " ", " ", "\n", "\n\n", "<close>", "<b>", "</think>", "/no_think", '"', "x"]
)
texts = st.lists(pieces, max_size=4).map("".join)
plain_texts = st.tuples(*[st.sampled_from(part) for part in (["", " ", "\n"], ["a", "b c"], ["", " ", "\n"])])
any_text = st.one_of(plain_texts.map("".join), plain_texts.map("".join), texts)
roles = st.sampled_from(["ua", "sua", "uaua", "uaa", "suaua", "uau"])
ROLE_NAMES = {"s": "system", "u": "user", "a": "assistant"}


def skeletons_of(source, stops):
    template = ChatTemplate(source, None, {"bos_token": "<s>", "eos_token": "</s>"}, None)
    added = TOKENS + IM_TOKENS
    return Skeletons(SpanFinder(template, learn_style(template, added, stops), added))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_skeleton_gives_what_the_marks_give(name):
    skeletons = skeletons_of(*TEMPLATES[name])
    answered = []

    @settings(max_examples=80, deadline=None)
    @given(roles, st.lists(any_text, min_size=5, max_size=5))
    def compare(letters, contents):
        messages = [{"role": ROLE_NAMES[letter], "content": text} for letter, text in zip(letters, contents)]  # noqa: B905
        if found := skeletons.find(messages):
            expected = skeletons.finder.find(messages, None)
            expected.places = {}
            assert found == expected
            answered.append(messages)

    compare()
    assert answered


def test_a_template_that_looks_at_a_text_gets_no_short_cut_for_it():
    source = (
        "{% for m in messages %}{{ '<open>loud ' if '!' in m.content else '<open>' }}{{ m.content }}<close>{% endfor %}"
    )
    skeletons = skeletons_of(source, ["<close>"])
    assert skeletons.find(chats.chat("Hi", "Hello")).spans == {1: (21, 33)}
    assert skeletons.find(chats.chat("Hi!", "Hello")) is None
