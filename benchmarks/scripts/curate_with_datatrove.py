"""datatrove's filters, or its four steps of MinHash, at their defaults. What is left is written uncompressed."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

FILTERS = {
    "gopher": [filters.GopherQualityFilter, filters.GopherRepetitionFilter],
    "fineweb": [filters.FineWebQualityFilter],
    "c4": [filters.C4QualityFilter],
}

if __name__ == "__main__":
    corpus, output, scratch, *what = sys.argv[1:]
    reader, writer = JsonlReader(corpus), JsonlWriter(output, compression=None)
    signatures, buckets, removals = (f"{scratch}/{name}" for name in ("signatures", "buckets", "removals"))
    if what == ["near"]:
        steps = [
            (2, [reader, dedup.MinhashDedupSignature(signatures)]),
            (14, [dedup.MinhashDedupBuckets(signatures, buckets)]),
            (1, [dedup.MinhashDedupCluster(buckets, removals)]),
            (2, [reader, dedup.MinhashDedupFilter(removals), writer]),
        ]
    else:
        steps = [(2, [reader, *(kind() for name in what for kind in FILTERS[name]), writer])]
    for number, (tasks, pipeline) in enumerate(steps):
        LocalPipelineExecutor(pipeline, tasks, workers=2, logging_dir=f"{scratch}/{number}", start_method="fork").run()
