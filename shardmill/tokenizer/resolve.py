"""Settle, before any work, what a tokenizer adds to each document and which engine may run it."""

import datetime
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import msgspec
import tokenizers

from shardmill.chat.style import ChatStyle, learn_style
from shardmill.chat.template import ChatTemplate, choose_template
from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.arrays import string_array
from shardmill.format.manifest import TokenizerInfo
from shardmill.format.paths import TOKENIZER_FILES, tokenizer_path
from shardmill.format.receipt import StoredFile
from shardmill.format.tokenizer import LEGACY
from shardmill.options import EncodeOptions, is_chat
from shardmill.tokenizer.fast import fast_engine
from shardmill.tokenizer.fetch import GENERATION_CONFIG
from shardmill.tokenizer.pair_template import PairTemplate, read_pair_template
from shardmill.tokenizer.reference import Reference

_PROBES = [
    "The miller's wheel didn't turn; WE'LL wait 12345 days, or 3.14159.",
    "  two leading spaces,   runs of them,\ttabs\t\tand trailing ones   ",
    "\n\nline one\r\nline two\r\n\r\n\n    indented\n",
    "Größe, naïve, cafe\u0301, ﬁn, Ｆｕｌｌ, İstanbul, ΣΊΣΥΦΟΣ",
    "Привет, мир. 你好，世界。こんにちは 안녕 مرحبا नमस्ते ๑๒๓",
    "👩‍👩‍👧 🇺🇳 \u00a0\u2003\u2028\u0085\u200b\ufeff\ufffd\x00\x1f\x7f ▁ Ġ",
    "x" * 300 + "-" * 70 + " " * 40 + "9" * 20,
    "a",
]


@dataclass(frozen=True)
class TokenizerSpec:
    """All that a worker needs to know about the tokenizer, besides its tokenizer.json."""

    info: TokenizerInfo
    parse_special: bool
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]  # what the post-processor puts after a document, then the end token if one is appended
    chat: ChatTemplate | None
    why_slow: str | None  # why no faster engine can be used
    style: ChatStyle | None = None  # of `chat`
    pair: PairTemplate | None = None

    def slow_path_note(self) -> str | None:
        if self.why_slow is None:
            return None
        upgrade = " tokenizers 1.x is far faster than this version." if LEGACY else ""
        return f"Slow path: tokenizers {tokenizers.__version__} does the work, since {self.why_slow}.{upgrade}"

    def stop_warning(self) -> str | None:
        if self.style is None or self.style.stops_answers or len(closers := self.style.text.closers) != 1:
            return None
        return (
            f"The chat template ends an answer with {closers[0]}, which is trained, but {self.info.name} doesn't stop "
            "at that. Add it to eos_token_id in the trained model's generation config."
        )


def resolve_tokenizer(
    name: str, files: dict[str, bytes], options: EncodeOptions, *, try_fast: bool
) -> tuple[TokenizerSpec, Reference]:
    """The spec, and the tokenizer that was loaded to find it."""
    definition = files["tokenizer.json"]
    parse_special = options.parse_special_tokens or is_chat(options)
    try:
        reference = Reference(definition, parse_special)
        dropout = reference.outline.model.dropout
        settings = [
            json.loads(files.get(f"{n}.json", b"{}")) for n in ("tokenizer_config", "special_tokens_map", "config")
        ]
        generation = json.loads(files.get(GENERATION_CONFIG, b"{}"))
    except Exception as error:  # tokenizers 0.x raises plain Exception
        raise UsageError(f"the tokenizer {name} can't be loaded: {error}. Check its JSON files.") from error
    if dropout:
        raise UsageError(f"the tokenizer {name} has BPE dropout, so its ids are random. Set dropout to null.")

    prefix, suffix = _wrapping(reference, name)
    found = {role: _special_id(role, reference, settings) for role in ("bos", "eos", "pad")}
    eos = found["eos"] if found["eos"] is not None or not suffix else suffix[-1]
    if options.eos not in ("auto", "none"):
        if (eos := reference.tokenizer.token_to_id(options.eos)) is None:
            raise UsageError(f"--eos {options.eos} is not one token of {name}. Pass a token of it, or none.")
        suffix += () if suffix[-1:] == (eos,) else (eos,)
    elif options.eos == "auto" and not suffix and not is_chat(options):
        if eos is None:
            raise UsageError(
                f"the tokenizer {name} doesn't say which token ends a document. Pass --eos TOKEN or --eos none."
            )
        suffix = (eos,)
    pair = read_pair_template(name, reference.outline.post_processor) if options.pair_column else None
    special = pair.special_tokens if pair else len(prefix) + len(suffix)
    shortest = min(options.max_length or 2**31, options.pack or 2**31, options.max_target_length or 2**31)
    if shortest <= special:
        raise UsageError(f"{shortest} tokens leave no room for text beside the special tokens of {name}. Allow more.")
    if options.stride and options.max_length and options.stride >= (room := options.max_length - special):
        raise UsageError(f"--stride {options.stride} is the overlap of windows that hold {room} tokens. Pass less.")

    chat = style = None
    if is_chat(options):
        chat = choose_template(name, files, options.chat_template, options.template_date or datetime.date.today())
        asked = [] if options.eos in ("auto", "none") else [eos]
        stop_ids = asked + (_end_ids(generation) or [found["eos"], *_end_ids(settings[-1])])
        style = _learn_style(name, chat, reference, stop_ids, must_stop=options.eos != "none")
    bos = found["bos"] if found["bos"] is not None or not prefix else prefix[0]
    pad = next((token for token in (found["pad"], eos) if token is not None), 0)
    info = _describe(name, files, reference, bos, eos, pad)
    why_slow = _why_slow(reference) if try_fast else "no faster engine was tried"
    return TokenizerSpec(info, parse_special, prefix, suffix, chat, why_slow, style, pair), reference


def _end_ids(config: dict[str, Any]) -> list[Any]:
    ids = config.get("eos_token_id")
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _learn_style(
    name: str, chat: ChatTemplate, reference: Reference, stop_ids: list[Any], must_stop: bool
) -> ChatStyle:
    added = {token["id"]: str(token["content"]) for token in reference.outline.added_tokens}
    stops = list(dict.fromkeys(added[number] for number in stop_ids if number in added))
    style = learn_style(chat, list(added.values()), stops)
    if must_stop and not (style.stops_answers or style.text.closers):
        raise UsageError(
            f"no token that makes {name} stop ({listed(stops) or 'it names none'}) follows an answer in the chat "
            f"template, so the model would never learn to stop. Put the model's {GENERATION_CONFIG} beside the "
            "tokenizer, name the stop token with --eos TOKEN, or end each answer with {{ eos_token }} in a "
            "--chat-template. To do without, pass --eos none."
        )
    return style


def _describe(
    name: str, files: dict[str, bytes], reference: Reference, bos: int | None, eos: int | None, pad: int
) -> TokenizerInfo:
    sums = {file: hashlib.sha256(files[file]).hexdigest() for file in sorted(files) if file in TOKENIZER_FILES}
    folder = hashlib.sha256(json.dumps(sums).encode()).hexdigest()[:32]
    stored = [StoredFile(tokenizer_path(folder, file), len(files[file]), sums[file]) for file in sums]
    vocabulary = reference.tokenizer.get_vocab(with_added_tokens=True)
    vocabulary_hash = hashlib.sha256(msgspec.json.encode(vocabulary, order="sorted")).hexdigest()[:32]
    return TokenizerInfo(name, folder, vocabulary_hash, max(vocabulary.values()) + 1, bos, eos, pad, stored)


def _wrapping(reference: Reference, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after any text."""
    added = tuple(reference.encode_one("", post_process=True).tolist())
    pairs = [(reference.encode_one(text).tolist(), reference.encode_one(text, True).tolist()) for text in _PROBES]
    for cut in range(len(added) + 1):
        if all(whole == [*added[:cut], *body, *added[cut:]] for body, whole in pairs):
            return added[:cut], added[cut:]
    raise UsageError(f"the post-processor of {name} does more than wrap a text in special tokens. Simplify it.")


def _special_id(role: str, reference: Reference, settings: list[dict[str, Any]]) -> int | None:
    for values in settings:
        token, number = values.get(f"{role}_token"), values.get(f"{role}_token_id")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and (found := reference.tokenizer.token_to_id(token)) is not None:
            return int(found)
        number = number[0] if isinstance(number, list) and number else number
        if isinstance(number, int) and number >= 0 and reference.tokenizer.id_to_token(number) is not None:
            return number
    return None


def _why_slow(reference: Reference) -> str | None:
    if (engine := fast_engine(reference.outline)) is None:
        return "no faster engine knows this kind of tokenizer"
    added = [token["content"] for token in reference.outline.added_tokens]
    probes = _PROBES + [f"{token}a {token} b\n{token}{token}  {token}" for token in added[:300]]
    try:
        fast = engine(reference)
        # One odd character must not keep the rest of its probe from being tried.
        odd = sorted(set("".join(probes)))
        left_out = {ord(odd[row]): None for row in fast.doubtful(string_array(odd))}
        texts = string_array([probe.translate(left_out) for probe in probes])
        tokens = fast.encode(texts)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is no Exception
        return f"{engine.name} can't load this tokenizer ({str(error).partition(chr(10))[0][:120]})"
    if len(left_out) > len(odd) // 10 or not tokens.equals(reference.encode(texts)):
        return f"{engine.name} gives other ids for this tokenizer"
    return None
