"""The rules of --filter."""

import numpy as np
import pyarrow as pa

from shardmill.curate.documents import Documents
from shardmill.curate.rule import Rule
from shardmill.format.arrays import Array
from shardmill.options import CurateOptions
from shardmill.options.thresholds import THRESHOLDS, limits_of


class Filter(Rule):
    def __init__(self, name: str, options: CurateOptions) -> None:
        super().__init__(name, list(THRESHOLDS[name]))
        self.edits = name == "c4"
        self._limits = np.array(limits_of(name, options.thresholds))

    def judge(self, documents: Documents) -> tuple[Array, Documents]:
        from shardmill.curate.compiled import c4, characters, fineweb, gopher, utf8

        arguments = (*utf8(documents.bodies), characters.flag_table(), self._limits)
        if not self.edits:
            return (gopher if self.name == "gopher" else fineweb).judge(*arguments), documents
        reasons, data, edges = c4.clean(*arguments)
        buffers = [None, pa.py_buffer(edges.astype(np.int32)), pa.py_buffer(data)]
        return reasons, Documents.of_texts(pa.Array.from_buffers(pa.string(), len(reasons), buffers), documents.rows)
