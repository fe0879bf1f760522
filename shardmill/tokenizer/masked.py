"""Encode conversations and prompt-completion pairs, with a mask over the tokens to train on."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any

import numpy as np

from shardmill.chat.conversation import read_conversation, strings_in, without_nulls
from shardmill.chat.preference import one_side
from shardmill.chat.spans import Span, SpanFinder
from shardmill.chat.style import learn_style
from shardmill.chat.template import BadConversation
from shardmill.chat.tool_calls import for_style
from shardmill.format.arrays import Array, string_array
from shardmill.options import EncodeOptions
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.resolve import TokenizerSpec


@dataclass(frozen=True)
class _Marked:
    text: str
    spans: list[Span]
    closers: list[str]  # for each span, the added token that it ends with, or ""
    lacks_reasoning: bool = False
    has_losses: bool = False


@dataclass(frozen=True)
class Masked:
    tokens: Tokens
    reasons: dict[int, str]  # for each bad row, which has no tokens
    without_reasoning: list[int]  # the rows of which the template left out an earlier turn's reasoning
    with_losses: list[int]  # or anything else


class MaskedEncoder:
    """A record is a dict of the values of the --*-column options, and says whether it was read from Arrow structs."""

    def __init__(self, encoder: Encoder, spec: TokenizerSpec, options: EncodeOptions) -> None:
        self._encoder, self._spec, self._options = encoder, spec, options
        added = encoder.engines.reference.outline.added_tokens
        special = [re.escape(str(token["content"])) for token in added if token.get("special")]
        self._special = re.compile("|".join(special)) if special and not options.parse_special_tokens else None
        self._added = [str(token["content"]) for token in added]
        self._added_lengths = sorted(set(map(len, self._added)))[::-1]
        self._added_ids = {str(token["content"]): token["id"] for token in added if token["content"].strip()}
        self._finder = SpanFinder(spec.chat, spec.style, self._added) if spec.chat and spec.style else None
        self._finder_with = lru_cache(32)(self._new_finder)

    def encode(self, records: Iterable[dict[str, Any]], side: str | None = None) -> Masked:
        """Of preference records, one `side`."""

        def mark(record: dict[str, Any]) -> _Marked:
            has_structs = record.pop("has_structs")
            if has_structs and self._finder:
                record = {name: without_nulls(value) for name, value in record.items()}
            record = one_side(record, side, is_chat=bool(self._finder)) if side else record
            return self._mark_conversation(record) if self._finder else self._mark_pair(record)

        return self._encode(records, mark, *(((), ()) if self._finder else (self._spec.prefix, self._spec.suffix)))

    def _mark_conversation(self, record: dict[str, Any]) -> _Marked:
        conversation = read_conversation(record, only_last=self._options.train_on == "last")
        variables = conversation.variables
        finder = self._finder_with(json.dumps(variables, default=str)) if variables else self._finder
        assert finder
        messages = for_style(conversation.messages, finder.style)
        self._refuse_special([messages, conversation.tools, variables])
        found = finder.find(messages, conversation.tools)
        if found.losses and not self._options.allow_template_loss:
            raise BadConversation(
                f"the chat template leaves out {found.losses[0]}; pass another --chat-template, or "
                "--allow-template-loss"
            )
        spans = [found.spans[turn] for turn in conversation.trained]
        closers = [self._closer(found.text, end) for _, end in spans]
        return _Marked(found.text, spans, closers, found.lacks_reasoning, bool(found.losses) or found.lacks_tools)

    def _closer(self, text: str, end: int) -> str:
        for length in self._added_lengths:
            if length <= end and (token := text[end - length : end]) in self._added_ids:
                return token
        return ""

    def _new_finder(self, variables: str) -> SpanFinder:
        """Variables such as enable_thinking change how a template writes a turn, so its style is learnt again."""
        assert self._spec.chat
        assert self._spec.style
        chat = replace(self._spec.chat, tokens=self._spec.chat.tokens | json.loads(variables))
        return SpanFinder(chat, learn_style(chat, self._added, list(self._spec.style.stops)), self._added)

    def _mark_pair(self, record: dict[str, Any]) -> _Marked:
        prompt, completion = record["prompt"], record["completion"]
        if prompt is None or not completion or completion.isspace():
            raise BadConversation("the prompt is null" if prompt is None else "the completion is empty")
        self._refuse_special([prompt, completion])
        return _Marked(prompt + completion, [(len(prompt), len(prompt + completion))], [""])

    def _refuse_special(self, value: Any) -> None:
        if self._special and (found := self._special.search("\0".join(strings_in(value)))):
            raise BadConversation(
                f"it holds the special token {found[0]}; pass --parse-special-tokens if that is meant"
            )

    def _encode(
        self,
        values: Iterable[dict[str, Any]],
        mark: Callable[[dict[str, Any]], _Marked],
        prefix: tuple[int, ...],
        suffix: tuple[int, ...],
    ) -> Masked:
        documents, masks, reasons = {}, {}, {}
        marked: dict[int, _Marked] = {}
        for row, value in enumerate(values):
            try:
                (record := mark(value)).text.encode()
                marked[row] = record
            except (BadConversation, UnicodeEncodeError) as error:
                reasons[row] = str(error)
        texts = [part for record in marked.values() for part in (record.text, *_probes(record))]
        tokens = self._encoder.encode(string_array(texts))
        encoded = (tokens.ids[start:end] for start, end in pairwise(tokens.edges.tolist()))
        for row, record in marked.items():
            ids, *probes = islice(encoded, 1 + len(record.spans) + record.closers.count(""))
            try:
                mask = self._mask(ids, iter(probes), record)
            except BadConversation as error:
                reasons[row] = str(error)
                continue
            documents[row] = np.concatenate([prefix, ids, suffix]) if prefix or suffix else ids
            masks[row] = np.concatenate([np.zeros(len(prefix), np.bool_), mask, np.ones(len(suffix), np.bool_)])
        rows, none = range(len(documents) + len(reasons)), np.empty(0, np.bool_)
        return Masked(
            Tokens.of([documents.get(row, none) for row in rows], [masks.get(row, none) for row in rows]),
            reasons,
            [row for row, record in marked.items() if record.lacks_reasoning],
            [row for row, record in marked.items() if record.has_losses],
        )

    def _mask(self, ids: Array, probes: Iterator[Array], record: _Marked) -> Array:
        """A token that straddles the edge of a span belongs to it, as in transformers."""
        reference, text = self._encoder.engines.reference, record.text
        spell, mask = reference.tokenizer.id_to_token, np.zeros(len(ids), np.bool_)
        places = {token: (ids == self._added_ids[token]).nonzero()[0] for token in set(record.closers) if token}
        is_whole = {token: len(found) == text.count(token) for token, found in places.items()}  # each time it's written
        anchor = base = 0  # the last closer's place in the text, and among the ids
        for (_, stop), closer in zip(record.spans, record.closers, strict=True):
            start, _ = _find_edge(ids[base:], next(probes), spell)
            if closer and is_whole[closer]:
                end, straddled = int(places[closer][text.count(closer, 0, stop) - 1]) + 1 - base, False
            else:
                opening = reference.encode_one(text[anchor:stop]) if closer else next(probes)
                end, straddled = _find_edge(ids[base:], opening, spell)
            mask[base + start : base + end + straddled] = True
            if closer:
                anchor, base = stop - len(closer), base + end - 1
        if not mask.any():
            raise BadConversation("the assistant's text has no tokens to train on")
        return mask


def _probes(record: _Marked) -> Iterator[str]:
    """tokenizers 1.x gives no offsets. So a place is found among the tokens by encoding the text up to it.

    That starts at the last closer, where a token is sure to start. A closer's own place is found by its id.
    """
    anchor = 0
    for (start, end), closer in zip(record.spans, record.closers, strict=True):
        yield record.text[anchor:start]
        if closer:
            anchor = end - len(closer)
        else:
            yield record.text[anchor:end]


def _find_edge(ids: Array, opening: Array, spell: Callable[[int], str]) -> tuple[int, bool]:
    """How many of a text's tokens lie within its opening, and whether the next one straddles the edge.

    The opening's last tokens may differ from the whole text's, but they must spell the same characters.
    """
    length = min(len(ids), len(opening))
    if ids[:length].tobytes() == opening.tobytes():
        return length, False
    different = np.flatnonzero(ids[:length] != opening[:length])
    count = int(different[0]) if len(different) else length
    rest = "".join(map(spell, opening[count:].tolist()))
    while rest and count < len(ids) and rest.startswith(piece := spell(int(ids[count]))):
        rest, count = rest[len(piece) :], count + 1
    if rest and not (count < len(ids) and spell(int(ids[count])).startswith(rest)):
        raise BadConversation("the tokens don't line up with the turns, so no mask can be found")
    return count, bool(rest)
