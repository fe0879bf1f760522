"""datatrove's DocumentTokenizer, with its shuffle off."""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    definition, corpus, output, scratch = sys.argv[1:]
    tokenizer = DocumentTokenizer(
        output, tokenizer_name_or_path=definition, eos_token="<|endoftext|>", shuffle_documents=False
    )
    tasks = len(list(Path(corpus).iterdir()))
    LocalPipelineExecutor([JsonlReader(corpus), tokenizer], tasks=tasks, workers=2, logging_dir=scratch).run()
