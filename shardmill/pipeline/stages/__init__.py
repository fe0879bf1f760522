"""One module for each stage. This list is a record's whole way, from its source to Parquet."""

from shardmill.pipeline.stage import Stage
from shardmill.pipeline.stages import (
    blanks,
    decontaminate,
    dedup,
    encode,
    join,
    language,
    lengths,
    limit,
    pack,
    passages,
    quality,
    read,
    sample,
    split,
    split_by,
    tokenized,
    transform,
    types,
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
    split_by.NameSplits,  # note the split that --split-by gives each record
    # The stages of curation stand together, since they are run in one pass.
    language.Language,  # drop by --language
    quality.QualityFilter,  # drop by each --filter
    decontaminate.Decontaminate,  # drop what overlaps a test set
    dedup.Dedup,  # drop duplicates
    # From here on, records have tokens.
    encode.Encode,  # tokenize
    passages.Passages,  # cut by --stride, and join the texts of a pair
    lengths.Lengths,  # truncate or reject what is too long
    limit.Limit,  # stop at --max-tokens
    split.Split,  # move --validation-fraction of the training records to validation
    split_by.SplitBy,  # move each training record to that split
    pack.Pack,  # join documents into rows of --pack tokens
    write.Write,  # hand the rows to the Parquet writer
]
