"""Learn what a tokenizer does by trying it on a few awkward texts."""

from shardmill.errors import UsageError
from shardmill.format.arrays import string_array
from shardmill.tokenizer.fast import fast_engine
from shardmill.tokenizer.reference import Reference

_TRIAL_TEXTS = [
    "The miller's wheel didn't turn; WE'LL wait 12345 days, or 3.14159.",
    "  two leading spaces,   runs of them,\ttabs\t\tand trailing ones   ",
    "\n\nline one\r\nline two\r\n\r\n\n    indented\n",
    "Größe, naïve, cafe\u0301, ﬁn, Ｆｕｌｌ, İstanbul, ΣΊΣΥΦΟΣ",
    "Привет, мир. 你好，世界。こんにちは 안녕 مرحبا नमस्ते ๑๒๓",
    "👩‍👩‍👧 🇺🇳 \u00a0\u2003\u2028\u0085\u200b\ufeff\ufffd\x00\x1f\x7f ▁ Ġ",
    "x" * 300 + "-" * 70 + " " * 40 + "9" * 20,
    "a",
]
_ADDED_TOKENS_TRIED = 300
_ERROR_CHARACTERS_SHOWN = 120


def find_wrapping(name: str, reference: Reference) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the ids that the post-processor of the tokenizer `name` puts before any text, and those after it."""
    added = reference.encode_one("", post_process=True).tolist()
    bare = [reference.encode_one(text).tolist() for text in _TRIAL_TEXTS]
    wrapped = [reference.encode_one(text, post_process=True).tolist() for text in _TRIAL_TEXTS]
    for prefix_length in range(len(added) + 1):
        prefix = added[:prefix_length]
        suffix = added[prefix_length:]
        if wrapped == [prefix + ids + suffix for ids in bare]:
            return tuple(prefix), tuple(suffix)
    raise UsageError(f"the post-processor of {name} does more than wrap a text in special tokens. Simplify it.")


def why_no_fast_engine(reference: Reference) -> str | None:
    """Return why no fast engine can run this tokenizer, in words for the user, or None if one can."""
    engine_class = fast_engine(reference.outline)
    if engine_class is None:
        return "no faster engine knows this kind of tokenizer"

    added_tokens = [token["content"] for token in reference.outline.added_tokens[:_ADDED_TOKENS_TRIED]]
    trial_texts = _TRIAL_TEXTS + [f"{token}a {token} b\n{token}{token}  {token}" for token in added_tokens]
    characters = sorted(set("".join(trial_texts)))
    try:
        fast = engine_class(reference)
        # An engine leaves to `tokenizers` any text with a *doubtful* character, one that it may get wrong. Those
        # characters are taken out, so that one of them doesn't keep the rest of its text from being tried.
        doubtful = [characters[row] for row in fast.doubtful(string_array(characters))]
        deletions = str.maketrans("", "", "".join(doubtful))
        texts = string_array([text.translate(deletions) for text in trial_texts])
        tokens = fast.encode(texts)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is no Exception.
        first_line = str(error).partition("\n")[0]
        return f"{engine_class.name} can't load this tokenizer ({first_line[:_ERROR_CHARACTERS_SHOWN]})"

    doubts_too_much = len(doubtful) > len(characters) // 10
    if doubts_too_much or not tokens.equals(reference.encode(texts)):
        return f"{engine_class.name} gives other ids for this tokenizer"
    return None
