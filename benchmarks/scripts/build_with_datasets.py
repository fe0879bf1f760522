"""datasets' map and to_parquet, with tokenizers 1.x and NumPy rows. Every step has two processes."""

import multiprocessing
import sys
from functools import cache
from pathlib import Path

import datasets
import numpy as np
import tokenizers


@cache
def load(definition):
    tokenizers.set_max_threads(1)
    return tokenizers.Tokenizer.from_file(definition).compile()


def tokenize(texts, definition):
    encodings = load(definition).encode_batch([text for text in texts if text.strip()], encode_special_tokens=True)
    return {"input_ids": [np.append(np.from_dlpack(e.ids_dlpack), 50256).astype(np.int32) for e in encodings]}


def write(half):
    data.shard(2, half).to_parquet(
        f"{output}/{half}.parquet", use_content_defined_chunking=False, write_page_index=False
    )


if __name__ == "__main__":
    definition, corpus, output, scratch = sys.argv[1:]
    files = sorted(map(str, Path(corpus).iterdir()))
    data = datasets.load_dataset("json", data_files=files, split="train", cache_dir=scratch, num_proc=2)
    features = datasets.Features({"input_ids": datasets.List(datasets.Value("int32"))})
    options = {"input_columns": "text", "remove_columns": data.column_names, "features": features}
    data = data.map(tokenize, batched=True, num_proc=2, fn_kwargs={"definition": definition}, **options)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(write, range(2))
