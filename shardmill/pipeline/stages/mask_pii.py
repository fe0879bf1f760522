"""Replace the e-mail addresses and public IP addresses in each record's texts, for --mask-pii."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.curate.addresses import EMAILS, IP_ADDRESSES, mask_addresses, may_have_addresses
from shardmill.format.arrays import from_numpy, string_array
from shardmill.pipeline.curation import Batch, CurationStage, Judgement
from shardmill.pipeline.stage import Context
from shardmill.records.batch import Records, Values, as_list
from shardmill.sources.columns import match_name


class MaskPii(CurationStage):
    """It drops nothing. It edits every column of the records' shape, both as it is tokenized and as it is stored."""

    flag = "--mask-pii"
    edits = True

    @property
    def name(self) -> str:
        return "mask-pii"

    def applies(self) -> bool:
        return self.recipe.curate.mask_pii

    def redact(self, text: str) -> str:
        return mask_addresses(text, Counter())

    def judge(self, batch: Batch, context: Context) -> Judgement:
        counts = Counter({EMAILS: 0, IP_ADDRESSES: 0})
        masked = self.masked(batch.records, counts)
        return Judgement(np.zeros(len(masked), np.uint16), records=masked, replaced=counts)

    def masked(self, records: Records, counts: Counter[str]) -> Records:
        inputs, columns = dict(records.inputs), dict(records.columns)
        for name in inputs.keys() & self.recipe.shape.columns.values():
            inputs[name] = _masked_column(inputs[name], counts)
            if stored_name := match_name(name, columns):
                is_same_text = self.recipe.shape.is_single_text
                columns[stored_name] = inputs[name] if is_same_text else _masked_column(columns[stored_name], Counter())
        return replace(records, inputs=inputs, columns=columns)


def _masked_column(values: Values, counts: Counter[str]) -> Values:
    if isinstance(values, list):
        return _masked(values, counts)
    if values.type != pa.string():
        given = as_list(values)
        masked = _masked(given, counts)
        return values if masked == given else pa.array(masked, values.type)
    is_suspect = may_have_addresses(values)
    if not is_suspect.any():
        return values
    masked_texts = string_array(_masked(values.filter(from_numpy(is_suspect)).to_pylist(), counts))
    places = np.where(is_suspect, len(values) + np.cumsum(is_suspect) - 1, np.arange(len(values)))
    return pa.concat_arrays([values, masked_texts]).take(from_numpy(places))


def _masked(value: Any, counts: Counter[str]) -> Any:
    """Return a copy of a value with the addresses in each of its texts replaced, at any depth."""
    if isinstance(value, str):
        return mask_addresses(value, counts)
    if isinstance(value, list):
        return [_masked(item, counts) for item in value]
    if isinstance(value, dict):
        return {name: _masked(item, counts) for name, item in value.items()}
    return value
