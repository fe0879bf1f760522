"""Settle, before any work, what a tokenizer adds to each document and which engine may run it."""

import datetime
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import msgspec
import tokenizers

from shardmill.chat.probing import learn_style
from shardmill.chat.style import ChatStyle
from shardmill.chat.template import ChatTemplate, choose_template
from shardmill.common.text import listed
from shardmill.errors import UsageError
from shardmill.format.manifest import TokenizerInfo
from shardmill.format.paths import GENERATION_CONFIG, TOKENIZER_FILES
from shardmill.format.tokenizer import LEGACY
from shardmill.format.tokenizer_files import DEFINITION, short_hash, stop_ids_in, with_files
from shardmill.options import EncodeOptions
from shardmill.options.shape import ShapeKind, shape_of
from shardmill.tokenizer.companions import check_settings, named_tokens, read_settings, with_listed_tokens
from shardmill.tokenizer.pair_template import PairTemplate, read_pair_template
from shardmill.tokenizer.reference import Reference
from shardmill.tokenizer.trials import find_wrapping, why_no_fast_engine

_EOS_KEYWORDS = ("auto", "none")  # Any other value of --eos is a token.


@dataclass(frozen=True)
class TokenizerSpec:
    """All that a worker needs to know about the tokenizer, besides its tokenizer.json."""

    info: TokenizerInfo
    parse_special: bool
    """Whether a special token that a text spells out becomes that token."""
    prefix: tuple[int, ...]
    """The ids that the post-processor puts before a document."""
    suffix: tuple[int, ...]
    """The ids that it puts after a document, and then the end token if one is appended."""
    chat: ChatTemplate | None
    why_slow: str | None
    """Why no fast engine can be used, or None if one can."""
    style: ChatStyle | None = None
    """The habits of the `chat` template."""
    pair: PairTemplate | None = None
    given_sha256: str | None = None
    """The hash of tokenizer.json as it was given, if tokens of the companion files had to be added to it."""

    def slow_path_note(self) -> str | None:
        """Return a note for the user if no fast engine is used."""
        if self.why_slow is None:
            return None
        upgrade = " tokenizers 1.x is far faster than this version." if LEGACY else ""
        return f"Slow path: tokenizers {tokenizers.__version__} does the work, since {self.why_slow}.{upgrade}"

    @property
    def stops(self) -> list[str]:
        """The tokens with which the chat template ends an answer or a tool call, whether or not the model knows it."""
        if self.style is None:
            return []
        endings = (self.style.answer_ending, self.style.call_ending)
        return [*self.style.stops, *(ending.closers[0] for ending in endings if len(ending.closers) == 1)]

    def stop_warning(self) -> str | None:
        """Return a warning if the chat template ends answers with one token, and the model doesn't stop at it."""
        if self.style is None or self.style.stops_answers:
            return None
        closers = self.style.answer_ending.closers
        if len(closers) != 1:
            return None
        return (
            f"The chat template ends an answer with {closers[0]}, which is trained, but {self.info.name} doesn't stop "
            "at that. Add it to eos_token_id in the trained model's generation config, as shardmill's trainers do."
        )


@dataclass(frozen=True)
class _LoadedTokenizer:
    """A tokenizer, with the settings in its companion files. A file that it lacks has no settings."""

    name: str
    files: dict[str, bytes]  # Their tokenizer.json has the tokens that the others list.
    reference: Reference
    settings: dict[str, Any]  # as transformers reads them
    tokenizer_config: dict[str, Any]
    special_tokens_map: dict[str, Any]
    model_config: dict[str, Any]
    generation_config: dict[str, Any]

    def declared_id(self, role: str) -> int | None:
        """Return the id of the "bos", "eos" or "pad" token, from the first file that names one of the vocabulary."""
        vocabulary = self.reference.tokenizer
        for settings in (self.settings, self.tokenizer_config, self.special_tokens_map, self.model_config):
            token = settings.get(f"{role}_token")
            if isinstance(token, dict):
                token = token.get("content")
            if isinstance(token, str) and vocabulary.token_to_id(token) is not None:
                return int(vocabulary.token_to_id(token))

            token_id = settings.get(f"{role}_token_id")
            if isinstance(token_id, list) and token_id:
                token_id = token_id[0]
            if isinstance(token_id, int) and token_id >= 0 and vocabulary.id_to_token(token_id) is not None:
                return token_id
        return None

    def declared_stop_ids(self) -> list[Any]:
        """Return the ids at which the model stops generating. The generation config decides, if it names any."""
        return stop_ids_in(self.generation_config) or [self.declared_id("eos"), *stop_ids_in(self.model_config)]


def resolve_tokenizer(
    name: str, files: dict[str, bytes], options: EncodeOptions, *, try_fast: bool
) -> tuple[TokenizerSpec, Reference]:
    """Return the spec of the tokenizer in `files`, and the engine that was loaded to find it.

    The engine's `definition` is the tokenizer.json to store, since it has the tokens of the companion files too.

    Raise `UsageError` if the tokenizer can't be used with these options.
    """
    shape = shape_of(options)
    parse_special = options.parse_special_tokens or shape.is_chat
    tokenizer = _load(name, files, parse_special=parse_special)
    reference = tokenizer.reference
    check_settings(name, files, reference.outline, is_chat=shape.is_chat)
    is_as_given = reference.definition is files[DEFINITION]

    prefix, suffix = find_wrapping(name, reference)
    eos_id = _choose_eos_id(tokenizer, options.eos, suffix)
    suffix = _with_end_token(name, suffix, eos_id, eos_option=options.eos, is_chat=shape.is_chat)

    pair = None
    if shape.kind is ShapeKind.PAIR:
        pair = read_pair_template(name, reference.outline.post_processor)
    _check_room_for_text(name, options, special_tokens=pair.special_tokens if pair else len(prefix) + len(suffix))

    template = None
    style = None
    if shape.is_chat:
        date = options.template_date or datetime.date.today()
        tokens = named_tokens(tokenizer.settings)
        template = choose_template(name, files, path=options.chat_template, date=date, tokens=tokens)
        style = _learn_chat_style(tokenizer, template, eos_id, eos_option=options.eos)

    spec = TokenizerSpec(
        info=_describe(tokenizer, prefix, eos_id),
        parse_special=parse_special,
        prefix=prefix,
        suffix=suffix,
        chat=template,
        why_slow=why_no_fast_engine(reference) if try_fast else "no faster engine was tried",
        style=style,
        pair=pair,
        given_sha256=None if is_as_given else hashlib.sha256(files[DEFINITION]).hexdigest(),
    )
    return spec, reference


def _load(name: str, files: dict[str, bytes], *, parse_special: bool) -> _LoadedTokenizer:
    def settings_in(file: str) -> Any:
        return json.loads(files.get(file, b"{}"))

    try:
        definition = with_listed_tokens(files)
        tokenizer = _LoadedTokenizer(
            name=name,
            files=files | {DEFINITION: definition},
            reference=Reference(definition, parse_special=parse_special),
            settings=read_settings(files),
            tokenizer_config=settings_in("tokenizer_config.json"),
            special_tokens_map=settings_in("special_tokens_map.json"),
            model_config=settings_in("config.json"),
            generation_config=settings_in(GENERATION_CONFIG),
        )
        dropout = tokenizer.reference.outline.model.dropout
    except Exception as error:  # tokenizers 0.x raises plain Exception.
        raise UsageError(f"the tokenizer {name} can't be loaded: {error}. Check its JSON files.") from error
    if dropout:
        raise UsageError(f"the tokenizer {name} has BPE dropout, so its ids are random. Set dropout to null.")
    return tokenizer


def _choose_eos_id(tokenizer: _LoadedTokenizer, eos_option: str, suffix: tuple[int, ...]) -> int | None:
    """Return the end token: that of --eos, or else the declared one, or else the last that the post-processor adds."""
    if eos_option not in _EOS_KEYWORDS:
        named_id = tokenizer.reference.tokenizer.token_to_id(eos_option)
        if named_id is None:
            raise UsageError(f"--eos {eos_option} is not one token of {tokenizer.name}. Pass a token of it, or none.")
        return int(named_id)
    declared_id = tokenizer.declared_id("eos")
    if declared_id is None and suffix:
        return suffix[-1]
    return declared_id


def _with_end_token(
    name: str, suffix: tuple[int, ...], eos_id: int | None, *, eos_option: str, is_chat: bool
) -> tuple[int, ...]:
    """Return the post-processor's `suffix`, with the end token after it if --eos calls for that."""
    if eos_option == "none":
        return suffix
    if eos_option == "auto" and (suffix or is_chat):  # The post-processor or the chat template ends the document.
        return suffix
    if eos_id is None:
        raise UsageError(
            f"the tokenizer {name} doesn't say which token ends a document. Pass --eos TOKEN or --eos none."
        )
    if suffix and suffix[-1] == eos_id:
        return suffix
    return (*suffix, eos_id)


def _check_room_for_text(name: str, options: EncodeOptions, *, special_tokens: int) -> None:
    limits = [limit for limit in (options.max_length, options.pack, options.max_target_length) if limit]
    if limits and min(limits) <= special_tokens:
        raise UsageError(
            f"{min(limits)} tokens leave no room for text beside the special tokens of {name}. Allow more."
        )
    if options.stride and options.max_length:
        room = options.max_length - special_tokens
        if options.stride >= room:
            raise UsageError(f"--stride {options.stride} is the overlap of windows that hold {room} tokens. Pass less.")


def _learn_chat_style(
    tokenizer: _LoadedTokenizer, template: ChatTemplate, eos_id: int | None, *, eos_option: str
) -> ChatStyle:
    """Return the template's style. Unless --eos is none, refuse a template that would never teach a model to stop."""
    stop_ids = tokenizer.declared_stop_ids()
    if eos_option not in _EOS_KEYWORDS:
        stop_ids = [eos_id, *stop_ids]
    added_tokens = {token["id"]: str(token["content"]) for token in tokenizer.reference.outline.added_tokens}
    stops = list(dict.fromkeys(added_tokens[stop_id] for stop_id in stop_ids if stop_id in added_tokens))

    style = learn_style(template, list(added_tokens.values()), stops)
    if eos_option != "none" and not style.stops_answers and not style.answer_ending.closers:
        raise UsageError(
            f"no token that makes {tokenizer.name} stop ({listed(stops) or 'it names none'}) follows an answer in the "
            f"chat template, so the model would never learn to stop. Put the model's {GENERATION_CONFIG} beside the "
            "tokenizer, name the stop token with --eos TOKEN, or end each answer with {{ eos_token }} in a "
            "--chat-template. To do without, pass --eos none."
        )
    return style


def _describe(tokenizer: _LoadedTokenizer, prefix: tuple[int, ...], eos_id: int | None) -> TokenizerInfo:
    """Return what the manifest records of the tokenizer."""
    bos_id = tokenizer.declared_id("bos")
    if bos_id is None and prefix:
        bos_id = prefix[0]
    pad_id = tokenizer.declared_id("pad")
    if pad_id is None:
        pad_id = eos_id or 0

    vocabulary = tokenizer.reference.tokenizer.get_vocab(with_added_tokens=True)
    without_files = TokenizerInfo(
        name=tokenizer.name,
        hash="",
        vocabulary_hash=short_hash(msgspec.json.encode(vocabulary, order="sorted")),
        vocab_size=max(vocabulary.values()) + 1,
        bos_id=bos_id,
        eos_id=eos_id,
        pad_id=pad_id,
        files=[],
    )
    return with_files(without_files, {file: data for file, data in tokenizer.files.items() if file in TOKENIZER_FILES})
