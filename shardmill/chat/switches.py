"""Read the *switches* of a message or of one of its parts: the keys that say whether it is to be trained on.

Every trainer has its own name for them. A key that looks like a switch, but whose meaning we don't know, is refused.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from shardmill.chat.template import BadConversation, Span

# OpenAI, ms-swift and slime read these on the assistant's turns alone, so a 1 on another turn asks for nothing.
_ONLY_FOR_THE_ASSISTANT = ("weight", "loss", "loss_scale", "step_loss_mask")
_ON_IF_TRUE = (*_ONLY_FOR_THE_ASSISTANT, "train", "training", "trainable", "loss_weight", "loss_mask")
_OFF_IF_TRUE = ("masked",)
_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

# Under these keys, axolotl lists the stretches of a turn's text that are trained on.
_STRETCH_LISTS = ("train_detail", "train_details", "training_detail", "training_details")

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_WORD_OF_A_SWITCH = re.compile("loss|(un)?mask(s|ed)?|weights?|(un)?train(ed|ing|able)?|learn(able)?")


def is_switched_on(keys: Mapping[str, Any], owner: str) -> bool:
    """Return whether a turn of the assistant, or a part of one, is trained on. An error calls it `owner`."""
    is_on = True
    for name, value in keys.items():
        if value is None or not _looks_like_switch(name):
            continue
        if name in _ON_IF_TRUE or name in _OFF_IF_TRUE:
            is_on &= _read_switch(name, value, owner)
        elif name not in _STRETCH_LISTS and _may_be_a_setting(value):
            raise BadConversation(
                f'{owner} has the key "{name}", which may say what to train on. With a --transform, remove it, or '
                'say the same with "train": true or false'
            )
    return is_on


def refuse_training_of(role: str, keys: Mapping[str, Any]) -> None:
    """Raise if a message that isn't the assistant's, or a part of one, asks to be trained on."""
    for name, value in keys.items():
        if value is None or name in _ONLY_FOR_THE_ASSISTANT:
            continue
        if name in _STRETCH_LISTS:
            asks = bool(_trained_stretches(name, value))
        else:
            asks = name in _ON_IF_TRUE or name in _OFF_IF_TRUE
            asks = asks and _read_switch(name, value, f"a {role} message")
        if asks:
            raise BadConversation(
                f"a {role} message asks by {name} to be trained on, and only the assistant's can be. "
                "Remove that key with a --transform"
            )


def unlisted_stretches(keys: Mapping[str, Any], text: str) -> list[Span]:
    """Return the stretches of a turn's text that its list of trained ones leaves out. With no list, there are none."""
    unlisted = []
    for name in _STRETCH_LISTS:
        if keys.get(name) in (None, ""):
            continue
        if keys[name] == [] and any(keys.get(switch) is not None for switch in _ON_IF_TRUE):
            continue  # As in axolotl, the turn's own switch then decides.
        place = 0
        for start, end in sorted(_trained_stretches(name, keys[name])):
            if start >= len(text):
                raise BadConversation(f"{name} has an offset beyond the turn's text")
            unlisted.append((place, start))
            place = max(place, end)
        unlisted.append((place, len(text)))
    return [(start, end) for start, end in unlisted if start < end]


def _trained_stretches(name: str, items: Any) -> list[Span]:
    problem = f"{name} is not a list of objects with begin_offset, end_offset and train"
    if not isinstance(items, list):
        raise BadConversation(problem)
    stretches = []
    for item in items:
        match item:
            case {"begin_offset": int(first), "end_offset": int(last), "train": train} if 0 <= first <= last:
                if _read_switch("train", train, name):
                    stretches.append((first, last + 1))
            case _:
                raise BadConversation(problem)
    return stretches


def _read_switch(name: str, value: Any, owner: str) -> bool:
    is_true = _as_bool(value)
    if is_true is None:
        raise BadConversation(f"{owner} has {name} {value!r}, and a loss mask holds only 0 or 1")
    return not is_true if name in _OFF_IF_TRUE else is_true


def _as_bool(value: Any) -> bool | None:
    return _VALUES.get(str(value).strip().lower())


def _may_be_a_setting(value: Any) -> bool:
    """Return whether a value could weigh or mask a text. A name, such as that of a training set, could not."""
    return not isinstance(value, str) or _as_bool(value) is not None


@lru_cache(1024)
def _looks_like_switch(name: str) -> bool:
    return any(_WORD_OF_A_SWITCH.fullmatch(word.lower()) for word in _WORD.findall(name))
