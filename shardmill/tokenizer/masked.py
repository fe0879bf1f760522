"""Encode conversations, and prompts with their completions, with a mask over the tokens to train on."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.chat.cells import strings_in
from shardmill.chat.conversation import read_conversation
from shardmill.chat.preference import one_side
from shardmill.chat.probing import learn_style
from shardmill.chat.skeletons import Skeletons
from shardmill.chat.spans import SpanFinder
from shardmill.chat.template import BadConversation, EqualSides, NothingToTrain
from shardmill.chat.tool_calls import adapt_to_style
from shardmill.chat.untrained_parts import trained_spans
from shardmill.common.verbatim import without_absent_fields
from shardmill.format.arrays import Array, string_array
from shardmill.options import EncodeOptions
from shardmill.records.tokens import Tokens
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.resolve import TokenizerSpec
from shardmill.tokenizer.span_masks import MaskFinder, SpannedText

_CACHED_SPAN_FINDERS = 32


@dataclass(frozen=True)
class Masked:
    """An encoded batch. `tokens` has a document for every record, and that of a bad record is empty.

    So is that of a record with nothing to train on, and those of a preference record with equal sides.
    """

    tokens: Tokens
    reasons: dict[int, str]  # Why each bad record is bad, by its row.
    with_equal_sides: list[int]
    without_reasoning: list[int]  # The rows in which the template left out an earlier turn's reasoning.
    with_losses: list[int]  # The rows in which it left out anything else.


@dataclass(frozen=True)
class _RenderedRecord(SpannedText):
    """A record's text, with what the chat template left out of it."""

    lacks_reasoning: bool = False
    has_losses: bool = False


class MaskedEncoder:
    """Encodes records of which only a part is trained on: the assistant's turns, or the completion.

    A record is a dict of its values by their columns' roles, such as "messages" or "prompt". Its further key
    "has_structs" says whether it was read from Arrow structs, which have a null for each key that a message lacks.
    """

    def __init__(self, encoder: Encoder, spec: TokenizerSpec, options: EncodeOptions) -> None:
        self._encoder = encoder
        self._spec = spec
        self._options = options
        reference = encoder.engines.reference
        added_tokens = reference.outline.added_tokens
        self._added_tokens = [str(token["content"]) for token in added_tokens]
        self._mask_finder = MaskFinder(reference)

        special_tokens = [str(token["content"]) for token in added_tokens if token.get("special")]
        self._forbidden_tokens: re.Pattern[str] | None = None
        if special_tokens and not options.parse_special_tokens:
            self._forbidden_tokens = re.compile("|".join(re.escape(token) for token in special_tokens))

        self._skeletons = None
        if spec.chat and spec.style:
            self._skeletons = Skeletons(SpanFinder(spec.chat, spec.style, self._added_tokens))
        self._span_finder_for = lru_cache(_CACHED_SPAN_FINDERS)(self._new_span_finder)
        # A chat template writes its own special tokens. Plain text gets those of any document.
        self._is_chat = self._skeletons is not None
        self._prefix = () if self._is_chat else spec.prefix
        self._suffix = () if self._is_chat else spec.suffix

    def encode(self, records: Iterable[dict[str, Any]], side: str | None = None) -> Masked:
        """Encode a batch of records. Of preference records, encode one `side`: "chosen" or "rejected"."""
        rendered: dict[int, _RenderedRecord] = {}
        reasons: dict[int, str] = {}
        with_equal_sides = []
        row_count = 0
        for row, record in enumerate(records):
            row_count += 1
            try:
                rendered[row] = self._render(record, side)
            except EqualSides:
                with_equal_sides.append(row)
            except NothingToTrain:
                continue
            except (BadConversation, UnicodeEncodeError) as error:
                reasons[row] = str(error)

        documents: list[Array] = [np.empty(0, np.int32)] * row_count
        masks: list[Array] = [np.empty(0, np.bool_)] * row_count
        encoded = self._encode_with_probes(rendered.values())
        for (row, spanned), (ids, *probes) in zip(rendered.items(), encoded, strict=True):
            try:
                mask = self._mask_finder.mask(spanned, ids, iter(probes))
            except BadConversation as error:
                reasons[row] = str(error)
                continue
            if mask.any():
                documents[row], masks[row] = self._with_special_tokens(ids, mask)

        return Masked(
            tokens=Tokens.of(documents, masks),
            reasons=reasons,
            with_equal_sides=with_equal_sides,
            without_reasoning=[row for row, record in rendered.items() if record.lacks_reasoning],
            with_losses=[row for row, record in rendered.items() if record.has_losses],
        )

    # From a record to its text

    def _render(self, record: dict[str, Any], side: str | None) -> _RenderedRecord:
        has_structs = record.pop("has_structs")
        if has_structs and self._is_chat:
            record = {role: without_absent_fields(value) for role, value in record.items()}
        if side:
            record = one_side(record, side, is_chat=self._is_chat)
        rendered = self._render_conversation(record) if self._is_chat else self._render_completion(record)
        rendered.text.encode()  # This raises for half of a surrogate pair, which JSON can spell.
        return rendered

    def _render_conversation(self, record: dict[str, Any]) -> _RenderedRecord:
        conversation = read_conversation(record, only_last=self._options.train_on == "last")
        assert self._skeletons
        finder = self._skeletons.finder
        if conversation.variables:
            finder = self._span_finder_for(json.dumps(conversation.variables, default=str))
        messages = adapt_to_style(conversation.messages, finder.style)
        self._refuse_special_tokens([messages, conversation.tools, conversation.documents, conversation.variables])

        found = self._skeletons.find(messages) if conversation.is_plain else None
        found = found or finder.find(messages, conversation.tools, conversation.documents)
        if found.losses and not self._options.allow_template_loss:
            raise BadConversation(
                f"the chat template leaves out {found.losses[0]}; pass another --chat-template, or "
                "--allow-template-loss"
            )
        spans = []
        for turn, untrained in conversation.trained_turns.items():
            if untrained:
                spans += trained_spans(found.text, found.spans[turn], messages[turn], found.places[turn], untrained)
            else:
                spans.append(found.spans[turn])
        return _RenderedRecord(
            text=found.text,
            spans=spans,
            closers=[self._mask_finder.closer_at(found.text, end) for _, end in spans],
            lacks_reasoning=found.lacks_reasoning,
            has_losses=bool(found.losses) or found.lacks_tools,
        )

    def _new_span_finder(self, variables_json: str) -> SpanFinder:
        """Learn the template's style again, since variables such as enable_thinking change how it writes a turn."""
        assert self._spec.chat
        assert self._spec.style
        template = replace(self._spec.chat, tokens=self._spec.chat.tokens | json.loads(variables_json))
        style = learn_style(template, self._added_tokens, stops=list(self._spec.style.stops))
        return SpanFinder(template, style, self._added_tokens)

    def _render_completion(self, record: dict[str, Any]) -> _RenderedRecord:
        prompt = record["prompt"]
        completion = record["completion"]
        if prompt is None:
            raise BadConversation("the prompt is null")
        if not completion or completion.isspace():
            raise BadConversation("the completion is empty")
        self._refuse_special_tokens([prompt, completion])
        text = prompt + completion
        return _RenderedRecord(text=text, spans=[(len(prompt), len(text))], closers=[""])

    def _refuse_special_tokens(self, values: list[Any]) -> None:
        if self._forbidden_tokens is None:
            return
        found = self._forbidden_tokens.search("\0".join(strings_in(values)))
        if found:
            raise BadConversation(
                f"it holds the special token {found[0]}; pass --parse-special-tokens if that is meant"
            )

    # From the text to its ids

    def _encode_with_probes(self, texts: Iterable[SpannedText]) -> list[list[Array]]:
        """Encode all in one batch. Return a list for each text, which has its own ids and then those of its probes."""
        groups = [[spanned.text, *spanned.probes()] for spanned in texts]
        distinct = list(dict.fromkeys(text for group in groups for text in group))  # Most probes are the same header.
        tokens = self._encoder.encode(string_array(distinct))
        encoded = (tokens.ids[start:end] for start, end in pairwise(tokens.edges.tolist()))
        ids_of = dict(zip(distinct, encoded, strict=True))
        return [[ids_of[text] for text in group] for group in groups]

    def _with_special_tokens(self, ids: Array, mask: Array) -> tuple[Array, Array]:
        """Return the ids and the mask with the tokens around a document. Those that end it are trained on."""
        if not self._prefix and not self._suffix:
            return ids, mask
        prefix_mask = np.zeros(len(self._prefix), np.bool_)
        suffix_mask = np.ones(len(self._suffix), np.bool_)
        return np.concatenate([self._prefix, ids, self._suffix]), np.concatenate([prefix_mask, mask, suffix_mask])
