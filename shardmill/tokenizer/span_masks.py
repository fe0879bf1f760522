"""Turn the spans of a text that are trained on, in characters, into a mask over its tokens.

tokenizers 1.x gives no offsets. So a place is found among the tokens by encoding the text up to that place. Such a
piece of the text is a *probe*.

A span's *closer* is the added token that it ends with, such as <|im_end|>. A token is sure to start there, so a
probe starts at the last closer before its place, and not at the start of the text. A closer's own place is found by
its id.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.chat.template import BadConversation, Span
from shardmill.format.arrays import Array
from shardmill.tokenizer.reference import Reference


@dataclass(frozen=True)
class SpannedText:
    """A text, with the spans of it that are trained on."""

    text: str
    spans: list[Span]
    closers: list[str]  # Each span's closer, or "" if it has none.

    def probes(self) -> list[str]:
        """Return a probe for the start of each span, and one for its end unless it has a closer.

        The span's closer often closes the user's turn before it too. The probe is then only the answer's header.
        """
        probes = []
        last_closer_at = 0
        for (start, end), closer in zip(self.spans, self.closers, strict=True):
            if closer:
                *earlier, header = self.text[last_closer_at:start].split(closer)
                probes.append(closer + header if earlier else header)
                last_closer_at = end - len(closer)
            else:
                probes += [self.text[last_closer_at:start], self.text[last_closer_at:end]]
        return probes


class MaskFinder:
    """Finds masks for one tokenizer. The caller encodes the texts and their probes, so that many share one batch."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        added_tokens = reference.outline.added_tokens
        self._closer_ids = {str(token["content"]): token["id"] for token in added_tokens if token["content"].strip()}
        self._closer_lengths = sorted({len(closer) for closer in self._closer_ids}, reverse=True)

    def closer_at(self, text: str, end: int) -> str:
        """Return the longest added token that ends at `end` in the text, or "" if none does."""
        for length in self._closer_lengths:
            if length <= end and text[end - length : end] in self._closer_ids:
                return text[end - length : end]
        return ""

    def mask(self, spanned: SpannedText, ids: Array, probes: Iterator[Array]) -> Array:
        """Return which of a text's `ids` are trained on. `probes` gives the ids of `spanned.probes()`.

        A token that straddles the edge of a span belongs to the span, as in transformers.
        """
        text = spanned.text
        closer_positions = self._closer_positions(spanned, ids)
        mask = np.zeros(len(ids), np.bool_)
        # The last closer is at this character of the text, and at this position among the ids.
        last_closer_at = 0
        base = 0
        for (span_start, span_end), closer in zip(spanned.spans, spanned.closers, strict=True):
            probe = next(probes)
            probe_base = base
            if closer and closer in text[last_closer_at:span_start]:  # The probe starts at the last of those.
                if closer in closer_positions:
                    probe_base = closer_positions[closer][text.count(closer, 0, span_start) - 1]
                else:
                    probe = self._reference.encode_one(text[last_closer_at:span_start])
            tokens_before, _ = self._find_edge(ids[probe_base:], probe)
            start = probe_base + tokens_before

            if closer in closer_positions:
                end = closer_positions[closer][text.count(closer, 0, span_end) - 1] + 1
                is_straddled = False
            else:
                probe = self._reference.encode_one(text[last_closer_at:span_end]) if closer else next(probes)
                tokens_within, is_straddled = self._find_edge(ids[base:], probe)
                end = base + tokens_within
            mask[start : end + 1 if is_straddled else end] = True
            if closer:
                last_closer_at = span_end - len(closer)
                base = end - 1
        return mask

    def _closer_positions(self, spanned: SpannedText, ids: Array) -> dict[str, list[int]]:
        """Return where each closer is among the ids. One that didn't become its own token every time is left out."""
        positions = {}
        for closer in set(spanned.closers):
            if closer:
                found = (ids == self._closer_ids[closer]).nonzero()[0]
                if len(found) == spanned.text.count(closer):
                    positions[closer] = found.tolist()
        return positions

    def _find_edge(self, ids: Array, probe: Array) -> tuple[int, bool]:
        """Return how many of a text's tokens lie within a probe, and whether the next one straddles the probe's end.

        The probe's last tokens may differ from the whole text's, but they must spell the same characters.
        """
        length = min(len(ids), len(probe))
        if ids[:length].tobytes() == probe.tobytes():
            return length, False

        spell = self._reference.tokenizer.id_to_token
        differences = np.flatnonzero(ids[:length] != probe[:length])
        count = int(differences[0]) if len(differences) else length
        unmatched = "".join(spell(token_id) for token_id in probe[count:].tolist())
        while unmatched and count < len(ids):
            piece = spell(int(ids[count]))
            if not unmatched.startswith(piece):
                if piece.startswith(unmatched):
                    return count, True
                break
            unmatched = unmatched[len(piece) :]
            count += 1
        if unmatched:
            raise BadConversation("the tokens don't line up with the turns, so no mask can be found")
        return count, False
