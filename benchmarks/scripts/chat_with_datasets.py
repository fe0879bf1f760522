"""datasets' batched map with transformers' apply_chat_template, in two processes. It finds no loss mask."""

import sys
from pathlib import Path

import datasets
import transformers

if __name__ == "__main__":
    name, corpus, output, scratch = sys.argv[1:]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    files = sorted(map(str, Path(corpus).iterdir()))
    data = datasets.load_dataset("json", data_files=files, split="train", cache_dir=scratch, num_proc=2)
    data = data.map(
        lambda messages: {"input_ids": tokenizer.apply_chat_template(messages, return_dict=False)},
        batched=True,
        num_proc=2,
        input_columns="messages",
        remove_columns="messages",
    )
    data.to_parquet(f"{output}/all.parquet", use_content_defined_chunking=False, write_page_index=False)
