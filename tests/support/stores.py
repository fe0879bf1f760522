"""hdfs:// without Hadoop: fsspec's wrapper, which is the same code, around pyarrow's local file system."""

from contextlib import contextmanager

import fsspec
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper, HadoopFileSystem

from shardmill.storage import remote


class LocalHadoop(ArrowFSWrapper):
    protocol = "hdfs"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


@contextmanager
def hdfs():
    fsspec.register_implementation("hdfs", LocalHadoop, clobber=True)
    try:
        yield
    finally:
        fsspec.register_implementation("hdfs", HadoopFileSystem, clobber=True)
        remote.forget("hdfs:///")
