"""Compare the engines on code points. For all of them: `python -m tests.tokenizer.code_points`.

Each family's tokenizer is made to show any difference in where a text is cut: its merges join each byte of a context
to any neighbour, so ids change whenever a cut moves.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from shardmill.format.arrays import string_array
from shardmill.tokenizer.fast import fast_engine
from shardmill.tokenizer.fast.bpe import BYTE_LETTERS
from shardmill.tokenizer.reference import Reference
from tests.support.tokenizers import llama_style

CONTEXTS = [
    "{}'s",
    "x'{}x",
    "a{}b",
    "A{}Bc",
    "{0}{0} {0}",
    "1{}23",
    "!{}.",
    " {}  a",
    "\n{}\n",
    "e{}\u0301",
    "a\u0315{}\u0323",
    "你{}好",
]
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|DIGITS| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
_MARKED = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
FAMILIES = {
    # name: the patterns that cut a text, and the normalizer
    "gpt2": ([], None),
    "neox": ([], "NFC"),
    "llama3": ([_WORDS.replace("DIGITS", r"\p{N}{1,3}")], None),
    "qwen2": ([_WORDS.replace("DIGITS", r"\p{N}")], "NFC"),
    "qwen3.5": ([_MARKED], "NFC"),
    "o200k": ([rf"{_CASED}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"], None),
    "tekken": ([rf"{_CASED.replace(_CONTRACTION + '?', '')}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"], None),
    "sentencepiece": (None, None),
    "smollm": ([], None),
    "deepseek3": ([r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", _DEEPSEEK], None),
}


REAL = {  # tokie's, which is compared with each tokenizer as it stands
    "bert": "google-bert/bert-base-uncased",
    "bert-cased": "google-bert/bert-base-multilingual-cased",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "t5": "google-t5/t5-small",
}


def definition(family):
    if family in REAL:
        return Path(hf_hub_download(REAL[family], "tokenizer.json")).read_bytes()
    patterns, normalizer = FAMILIES[family]
    if patterns is None:  # byte fallback, and no cutting
        with tempfile.TemporaryDirectory() as folder:
            return Path(llama_style(Path(folder)), "tokenizer.json").read_bytes()
    letters = BYTE_LETTERS
    context = sorted({*"".join(CONTEXTS).encode()} - {*b"{}0"})
    pairs = [*((a, b) for a in context for b in range(128, 256)), *((b, a) for a in context for b in range(128, 256))]
    pairs += [(a, b) for a in context for b in context] + [(a, b) for a in range(128, 192) for b in range(194, 245)]
    merges = [[letters[a], letters[b]] for a, b in dict.fromkeys(pairs)]
    vocabulary = {piece: n for n, piece in enumerate([*(letters[byte] for byte in range(256)), *map("".join, merges)])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": not patterns}
    cuts = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    cuts += [{"type": "Digits", "individual_digits": True}] * (family == "smollm")
    fields = dict.fromkeys(("truncation", "padding", "post_processor")) | {"version": "1.0", "added_tokens": []}
    fields |= {"normalizer": normalizer and {"type": normalizer}, "decoder": level}
    fields["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*cuts, level]} if cuts else level
    return json.dumps(fields | {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}).encode()


def text_of(point):
    return "\t".join(context.format(chr(point)) for context in CONTEXTS)


def differing(tokenizer, points):
    """Those of the code points on which the bare engines disagree, and those of them that would go unnoticed."""
    reference, found = Reference(tokenizer, False), []
    fast = fast_engine(reference.outline)(reference)
    for start in range(0, len(points), 20_000):
        block = points[start : start + 20_000]
        texts = string_array([text_of(point) for point in block])
        ours, theirs = fast.encode(texts), reference.encode(texts)
        if not ours.equals(theirs):
            found += [p for row, p in enumerate(block) if not np.array_equal(ours.document(row), theirs.document(row))]
    return found, set(found) - {found[row] for row in fast.doubtful(string_array(list(map(chr, found))))}


EVERY = [point for point in range(0x110000) if not 0xD800 <= point < 0xE000]

if __name__ == "__main__":
    unlisted = set()
    for family in sys.argv[1:] or [*FAMILIES, *REAL]:
        found, unnoticed = differing(definition(family), EVERY)
        unlisted |= unnoticed
        print(f"{family}: {len(found):,} code points differ, and {len(unnoticed):,} go unnoticed", flush=True)
    sys.exit("Unnoticed: " + " ".join(f"{point:X}" for point in sorted(unlisted)) if unlisted else 0)
