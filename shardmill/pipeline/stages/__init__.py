"""One module for each stage. This list is a record's whole way, from its source to Parquet."""

from shardmill.pipeline.stage import Stage
from shardmill.pipeline.stages import (
    blanks,
    block_urls,
    decontaminate,
    dedup,
    encode,
    extract,
    join,
    language,
    lengths,
    limit,
    mask_pii,
    pack,
    passages,
    quality,
    read,
    sample,
    score,
    split,
    split_by,
    tokenized,
    transform,
    types,
    where,
    write,
)

STAGES: list[type[Stage]] = [
    read.Read,  # parse the source files, and reject what isn't a record
    extract.ExtractFirst,  # take the main text of web pages here, if a transform needs it
    transform.Transform,  # run --transform
    types.Types,  # bring each column to its type, and reject what doesn't fit
    join.Join,  # make one batch of many small ones
    tokenized.Tokenized,  # take the tokens of a source that has them
    blanks.Blanks,  # skip records with no text
    sample.Sample,  # keep the --sample share
    split_by.NameSplits,  # note the split that --split-by gives each record
    # The stages of curation stand together, since they are run in one pass.
    extract.Extract,  # otherwise take it here, where --dedup can spare most of that work a second time
    where.Where,  # drop by each --where on a source's column
    block_urls.BlockUrls,  # drop by --block-urls
    language.Language,  # drop by --language
    quality.QualityFilter,  # drop by each --filter
    decontaminate.Decontaminate,  # drop what overlaps a test set
    dedup.Dedup,  # drop duplicates
    score.Score,  # add each --score, and drop by each --where on it
    mask_pii.MaskPii,  # replace addresses
    split_by.NameSplitsByScore,  # note the split that --split-by gives each record by a score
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
