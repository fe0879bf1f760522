"""The least that could work: msgspec, one tokenizer and Parquet, with a process for each core.

python bare.py ENGINE TOKENIZER_JSON EOS_ID WORKERS OUTPUT FILE...

With the output "none" it writes nothing, and gives only the seconds that each process spends within the tokenizer.
"""

import json
import multiprocessing
import sys
import time
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


class Record(msgspec.Struct):
    text: str


def gigatoken_encoder(definition):
    import gigatoken

    fields = json.loads(definition)
    fields["added_tokens"] = [token for token in fields["added_tokens"] if not token["special"]]
    tokenizer = gigatoken.Tokenizer.from_json(json.dumps(fields))

    def encode(texts):
        layout = tokenizer.encode_batch(texts, parallel=False).layout
        return layout.content.data.view(np.int32), layout.offsets.data

    return encode


def tokenizers_encoder(definition):
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_str(definition).compile()

    def encode(texts):
        encodings = tokenizer.encode_batch(texts, encode_special_tokens=True, truncation=None, padding=None)
        parts = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe"), np.cumsum([0, *map(len, parts)])

    return encode


@cache
def load_encoder():
    return {"gigatoken": gigatoken_encoder, "tokenizers": tokenizers_encoder}[engine](Path(tokenizer).read_text())


def time_tokenizer(number):
    encode, decoder, seconds = load_encoder(), msgspec.json.Decoder(Record), 0
    with open(files[number], "rb") as source:
        while block := source.read(1 << 20) + source.readline():
            texts = [record.text.encode() for record in decoder.decode_lines(block)]
            started = time.perf_counter()
            encode(texts)
            seconds += time.perf_counter() - started
    return seconds


def convert(number):
    started = time.time()
    encode = load_encoder()
    decoder, schema = msgspec.json.Decoder(Record), pa.schema({"input_ids": pa.list_(pa.int32())})
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": False, "write_statistics": False}
    options["column_encoding"] = {"input_ids.list.element": "BYTE_STREAM_SPLIT"}
    with (
        open(files[number], "rb") as source,
        pq.ParquetWriter(f"{output}/{number:05}.parquet", schema, **options) as out,
    ):
        while block := source.read(1 << 20) + source.readline():
            ids, edges = encode([record.text for record in decoder.decode_lines(block) if record.text.strip()])
            if eos != "none":
                ids, edges = np.insert(ids, edges[1:], int(eos)), edges + np.arange(len(edges))
            out.write_table(pa.table([pa.ListArray.from_arrays(edges.astype(np.int32), ids)], schema=schema))
    return started, time.time()


if __name__ == "__main__":
    engine, tokenizer, eos, workers, output, *files = sys.argv[1:]
    with multiprocessing.get_context("fork").Pool(int(workers)) as pool:
        if output == "none":
            seconds = sum(pool.map(time_tokenizer, range(len(files)), chunksize=1)) / int(workers)
        else:
            Path(output).mkdir(parents=True)
            starts, ends = zip(*pool.map(convert, range(len(files)), chunksize=1), strict=True)
            seconds = max(ends) - min(starts)
    print(json.dumps({"seconds": seconds}))
