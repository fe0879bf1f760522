"""Tokenizers for tests, and `tokenizers` itself as the independent answer."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

NUMBERS = 23_000


def _added(number, content):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": True, **flags}


def _save(folder, fields, **config):
    parts = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **dict.fromkeys(parts), **fields}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def numbers(folder, count=NUMBERS):
    vocabulary = {"<end>": 0, **{str(n): n for n in range(1, count)}, "<unk>": count}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    fields = {"added_tokens": [_added(0, "<end>")], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    return _save(folder, fields, eos_token="<end>")


def llama_style(folder):
    """SentencePiece-style BPE: byte fallback, a BOS from the post-processor, and no pre-tokenizer."""
    ranges = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz.,"]
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["i", "n"], ["▁", "a"], ["e", "r"], ["▁", "▁"], ["l", "l"]]
    vocabulary = {piece: number for number, piece in enumerate(ranges + ["".join(pair) for pair in merges])}
    bos, first, second = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        *({"Sequence": {"id": s, "type_id": 0}} for s in "AB"),
    )
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    back = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    model = {"vocab": vocabulary, "merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    fields = {
        "added_tokens": [_added(number, piece) for number, piece in enumerate(ranges[:3])],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "decoder": {"type": "Sequence", "decoders": back},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", **model},
    }
    return _save(folder, fields, bos_token="<s>", eos_token="</s>")


def with_special_tokens(base, folder, tokens, **config):
    fields = json.loads((Path(base) / "tokenizer.json").read_text())
    fields["added_tokens"] += [_added(len(fields["model"]["vocab"]) + n, token) for n, token in enumerate(tokens)]
    fields["model"]["type"] = "BPE"
    return _save(folder, fields, **config)


def from_hub(name, folder):
    shutil.copy(hf_hub_download(name, "tokenizer.json"), folder)
    for file in ("tokenizer_config.json", "config.json"):
        with suppress(FileNotFoundError):
            shutil.copy(hf_hub_download(name, file), folder)
    return str(folder)


def abridged(name, folder, size=2000):
    """A byte-level BPE from the Hub with only its first tokens. Loading a whole one is most of a small build."""
    path = Path(from_hub(name, folder), "tokenizer.json")
    fields = json.loads(path.read_text())
    model = fields["model"]
    vocabulary = model["vocab"] = {token: number for token, number in model["vocab"].items() if number < size}
    pairs = (merge.split(" ") for merge in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= vocabulary.keys()]
    for token in fields["added_tokens"]:
        token["id"] = vocabulary.setdefault(token["content"], len(vocabulary))
    path.write_text(json.dumps(fields))
    Path(folder, "config.json").unlink()  # it has the old ids
    return str(folder)


class Oracle:
    def __init__(self, name):
        path = Path(name, "tokenizer.json")
        fields = json.loads(Path(path if path.exists() else hf_hub_download(name, "tokenizer.json")).read_text())
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(fields | {"truncation": None, "padding": None}))
        self._compiled = self._tokenizer.compile() if hasattr(self._tokenizer, "compile") else None

    def ids(self, text, parse_special=False, wrap=True):
        if self._compiled:
            return self._compiled.encode(text, add_special_tokens=wrap, encode_special_tokens=not parse_special).ids
        self._tokenizer.encode_special_tokens = not parse_special
        return self._tokenizer.encode(text, add_special_tokens=wrap).ids

    def decode(self, ids):
        return (self._compiled or self._tokenizer).decode(list(ids), skip_special_tokens=False)
