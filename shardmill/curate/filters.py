"""Apply the quality rules of Gopher, FineWeb or C4 to texts. The rules themselves are in `compiled/`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.arrays import Array, byte_values
from shardmill.options.thresholds import limits_of


class FilterVerdicts(NamedTuple):
    """What a filter makes of a batch of texts."""

    reasons: Array  # the number of the rule that each text fails, from 1, or else 0
    values: Array  # what that rule measured
    edited: pa.Array | None = None  # from c4


def apply_filter(name: str, thresholds: Mapping[str, float | None], texts: pa.Array) -> FilterVerdicts:
    # Importing these loads numba, which a build with no filter doesn't need.
    from shardmill.curate.compiled import c4, characters, fineweb, gopher, utf8

    arguments = (*utf8(_with_line_feeds(texts)), characters.flag_table(), np.array(limits_of(name, thresholds)))
    if name == "gopher":
        return FilterVerdicts(*gopher.judge(*arguments))
    if name == "fineweb":
        return FilterVerdicts(*fineweb.judge(*arguments))
    reasons, sentences, data, edges = c4.clean(*arguments)
    buffers = [None, pa.py_buffer(edges.astype(np.int32)), pa.py_buffer(data)]
    return FilterVerdicts(reasons, sentences, pa.Array.from_buffers(pa.string(), len(reasons), buffers))


def _with_line_feeds(texts: pa.Array) -> pa.Array:
    """Return the texts with LF for each line end. The rules would take a CR for its line's last character."""
    if not (byte_values(texts) == ord("\r")).any():
        return texts
    # Windows makes CR CR LF of a CRLF that is written as text. In a text with no LF at all, each CR ends a line.
    without_crlf = pc.replace_substring_regex(texts, "\r+\n", "\n")
    return pc.if_else(pc.match_substring(texts, "\n"), without_crlf, pc.replace_substring(texts, "\r", "\n"))
