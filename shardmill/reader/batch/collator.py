"""Copy samples out of their row groups into the arrays of a batch, and derive its masks, labels and positions.

Large copies are made as bytes, which keeps the GIL. NumPy would give it up, and getting it back from a decoding thread
takes longer than the copy does.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.format.arrays import Array
from shardmill.format.columns import ATTENTION_MASK, INPUT_IDS, LABELS, LENGTHS, LOSS_MASK, POSITION_IDS, SAMPLE_MASK
from shardmill.reader.batch.plan import BatchPlan
from shardmill.reader.batch.samples import Samples
from shardmill.reader.batch.specs import ArraySpec
from shardmill.reader.batch.targets import IGNORED_LABEL

_MOST_VALUES_AT_ONCE = 384 * 1024
_MOST_BATCHES_AT_ONCE = 16

Dtypes = Mapping[str, np.dtype[Any]]


class Collator:
    """The maker of a stream's batches, which puts samples together into the arrays that a `BatchPlan` names."""

    def __init__(self, plan: BatchPlan) -> None:
        self.specs = plan.specs
        self._plan = plan

    def batches_at_once(self, batch_size: int) -> int:
        """Return how many batches to collate as one.

        Small batches of one shape are collated together, since each NumPy call hands the GIL to a decoding thread.
        """
        specs = self.specs.values()
        if any(None in spec.shape or spec.holds_objects for spec in specs):
            return 1
        values_in_a_batch = batch_size * sum(math.prod(_fixed_shape(spec)) for spec in specs)
        fitting = _MOST_VALUES_AT_ONCE // max(values_in_a_batch, 1)
        return min(max(fitting, 1), _MOST_BATCHES_AT_ONCE)

    def collate(self, samples: Samples, dtypes: Dtypes) -> dict[str, Array]:
        """Return the samples as a batch. `dtypes` holds the type of any array that isn't to have that of its spec."""
        plan = self._plan
        batch = {}
        token_spans = samples  # Where each sample's input_ids lie in the row groups.
        for name, spec in plan.copied.items():
            # Where all samples have one length, a list's spec has that length as its shape.
            is_list = spec.is_list or (spec.shape and plan.length)
            if not is_list:
                batch[name] = samples.stacked(name, spec.dtype, _fixed_shape(spec))
                continue
            spans = samples if plan.cuts_sequences else samples.values_of(name)
            batch[name] = spans.padded(name, spec.dtype, plan.length, pad=plan.pads.get(name, 0))
            if name == INPUT_IDS:
                token_spans = spans
            if name in plan.measured:
                batch[name + LENGTHS] = np.array(spans.lengths, np.int32)

        if plan.derived or plan.masks_stored_labels:
            self._add_derived(batch, token_spans, dtypes)
        for side in plan.sides:
            _add_derived_for_side(batch, samples, side)
        if SAMPLE_MASK in self.specs:
            batch[SAMPLE_MASK] = np.array(samples.counts) > 0
        return {name: batch[name].astype(dtypes.get(name, spec.dtype), copy=False) for name, spec in self.specs.items()}

    def _add_derived(self, batch: dict[str, Array], token_spans: Samples, dtypes: Dtypes) -> None:
        """Add the arrays that the plan derives from input_ids, and mask the labels of the tokens that don't count."""
        plan = self._plan
        ids = batch[INPUT_IDS]
        width = ids.shape[1]
        lengths = token_spans.lengths
        has_padding = min(lengths) < width
        is_real = _mask_of_lengths(lengths, width) if has_padding else None
        starts = token_spans.document_starts(width) if plan.needs_documents else []

        if ATTENTION_MASK in plan.derived:
            batch[ATTENTION_MASK] = np.ones(ids.shape, np.bool_) if is_real is None else is_real
        if POSITION_IDS in plan.derived:
            batch[POSITION_IDS] = _position_ids(starts, ids.shape, dtypes.get(POSITION_IDS, np.int32))
        if LABELS in plan.derived:
            # The ids get their final type first, so that the labels needn't be widened as well.
            ids = ids.astype(dtypes.get(INPUT_IDS, plan.copied[INPUT_IDS].dtype), copy=False)
            batch[INPUT_IDS] = ids
            batch[LABELS] = _copy(ids.astype(dtypes.get(LABELS, np.int32), copy=False))
        if LABELS in plan.derived or plan.masks_stored_labels:
            labels = batch[LABELS].astype(dtypes.get(LABELS, self.specs[LABELS].dtype), copy=False)
            # Nothing before a document's first token can predict it.
            labels.put(starts, IGNORED_LABEL)
            ignored = _ignored_tokens(is_real, batch.get(LOSS_MASK))
            if ignored is not None:
                np.putmask(labels, ignored, IGNORED_LABEL)
            batch[LABELS] = labels


def _add_derived_for_side(batch: dict[str, Array], samples: Samples, side: str) -> None:
    """Add the attention mask and the labels of the chosen or the rejected side of preference data."""
    ids = batch[side + INPUT_IDS]
    lengths = samples.values_of(side + INPUT_IDS).lengths
    batch[side + ATTENTION_MASK] = _mask_of_lengths(lengths, ids.shape[1])
    batch[side + LABELS] = np.where(batch[side + LOSS_MASK], ids.astype(np.int32), IGNORED_LABEL)


def _mask_of_lengths(lengths: list[int], width: int) -> Array:
    return np.arange(width) < np.array(lengths)[:, None]


def _ignored_tokens(is_real: Array | None, loss_mask: Array | None) -> Array | None:
    """Return a mask of the padding and of the tokens that the loss leaves out, or None if there can be neither."""
    if loss_mask is None:
        return None if is_real is None else ~is_real
    is_masked: Array = loss_mask == 0
    return is_masked if is_real is None else is_masked | ~is_real


def _position_ids(document_starts: list[int], shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an array that counts up from 0 at each of these starts, which are places in the flattened batch."""
    samples, width = shape
    counting = _count_to_power_of_two(width.bit_length(), dtype)
    runs = [counting[: stop - start] for start, stop in pairwise([*document_starts, samples * width])]
    return np.frombuffer(bytearray().join(runs), counting.format).reshape(shape)


@lru_cache(8)
def _count_to_power_of_two(exponent: int, dtype: Any) -> memoryview:
    """Return the numbers below 2**exponent. Batches of many widths can then share one cached array."""
    return np.arange(1 << exponent, dtype=dtype).data


def _copy(array: Array) -> Array:
    return np.frombuffer(bytearray(array.data), array.dtype).reshape(array.shape)


def _fixed_shape(spec: ArraySpec) -> tuple[int, ...]:
    return tuple(size or 0 for size in spec.shape)
