"""FineWeb's steps in datatrove, but for the URL lists and the language. What is left is written uncompressed."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    crawl, output, scratch = sys.argv[1:]
    filtered, signatures, buckets, removals = (f"{scratch}/{name}" for name in ("text", "sign", "buckets", "removals"))
    rules = [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]
    reader, writer = JsonlReader(filtered), JsonlWriter(output, compression=None)
    steps = [
        (2, [WarcReader(crawl), Trafilatura(favour_precision=True), *rules, JsonlWriter(filtered, compression=None)]),
        (2, [reader, dedup.MinhashDedupSignature(signatures)]),
        (14, [dedup.MinhashDedupBuckets(signatures, buckets)]),
        (1, [dedup.MinhashDedupCluster(buckets, removals)]),
        (2, [reader, dedup.MinhashDedupFilter(removals), PIIFormatter(), writer]),
    ]
    for number, (tasks, pipeline) in enumerate(steps):
        LocalPipelineExecutor(pipeline, tasks, workers=2, logging_dir=f"{scratch}/{number}", start_method="fork").run()
