"""One module for each stage. This list is a record's whole way, from its source to Parquet."""

from shardmill.pipeline.stage import Stage
from shardmill.pipeline.stages import (
    blanks,
    curate,
    encode,
    join,
    lengths,
    limit,
    pack,
    read,
    sample,
    split,
    tokenized,
    transform,
    types,
    windows,
    write,
)

STAGES: list[type[Stage]] = [
    read.Read,  # parse the source files, and reject what isn't a record
    transform.Transform,  # run --transform
    types.Types,  # bring each column to its type, and reject what doesn't fit
    join.Join,  # make one batch of many small ones
    tokenized.Tokenized,  # take the tokens of a source that has them
    blanks.Blanks,  # skip records with no text
    sample.Sample,  # keep the --sample share
    curate.Curate,  # drop by --language, --filter, --decontaminate and --dedup
    encode.Encode,  # tokenize
    windows.Windows,  # cut by --stride, and join the texts of a pair
    lengths.Lengths,  # truncate or reject what is too long
    limit.Limit,  # stop at --max-tokens
    split.Split,  # move --validation-fraction of train to validation
    pack.Pack,  # join documents into rows of --pack tokens
    write.Write,  # hand the rows to the Parquet writer
]
