"""One module for each stage. This list is a record's whole way, from its source to Parquet."""

from shardmill.stages import blanks, encode, lengths, pack, read, split, transform, types, write
from shardmill.stages.stage import Stage

STAGES: list[type[Stage]] = [
    read.Read,  # parse the source files, and reject what isn't a record
    transform.Transform,  # run --transform
    types.Types,  # bring each column to its type, and reject what doesn't fit
    blanks.Blanks,  # skip records with no text
    encode.Encode,  # tokenize
    lengths.Lengths,  # truncate or reject what is too long
    split.Split,  # move --validation-fraction of train to validation
    pack.Pack,  # join documents into rows of --pack tokens
    write.Write,  # hand the rows to the Parquet writer
]
