import bz2
import gzip
import lzma
import random

import pytest

from shardmill.errors import ShardmillError, SourceError
from shardmill.options.budget import Budget
from shardmill.sources import blocks
from shardmill.sources.compression import decompress, zstd
from tests.support.building import jsonl

CODECS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
TEXTS = [random.Random(n).randbytes(40).hex() for n in range(300)]


@pytest.mark.parametrize("suffix", CODECS)
def test_every_member_is_read_whatever_the_name(read, suffix):
    data = CODECS[suffix](jsonl(TEXTS[:100])) + CODECS[suffix](b"") + CODECS[suffix](jsonl(TEXTS[100:]))
    assert read(f"a.json.{suffix}", data).texts == TEXTS
    assert read("misnamed.jsonl", data, shard_size=1000).texts == TEXTS


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("damage", [lambda d: d[:-2], lambda d: d[: len(d) // 2], lambda d: d + b"junk" + d])
def test_a_damaged_stream_fails_the_build(read, suffix, damage):
    with pytest.raises(ShardmillError, match=rf"a\.jsonl\.{suffix} is (cut off|not valid)"):
        read(f"a.jsonl.{suffix}", damage(CODECS[suffix](jsonl(TEXTS))))


def test_a_long_zstd_window_is_read_or_named(read):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = compressor.compress(jsonl(TEXTS)) + compressor.flush()
    assert read("a.jsonl.zst", data).texts == TEXTS
    with pytest.raises(SourceError, match=r"long window, 2\.0 GiB.*--worker-memory 8GiB"):
        list(decompress([data], "zstd", "a.zst", Budget(10_000)))


def test_a_small_file_that_expands_into_one_record_is_refused(read, monkeypatch):
    data = zstd.compress(jsonl(["before"]) + b'{"text": "' + b"a" * 50_000_000 + b'"}\n' + jsonl(["after"]))
    assert read("a.jsonl.zst", data).texts == ["before", "after"]
    monkeypatch.setattr(blocks, "_LONGEST_SKIP", 10_000_000)
    with pytest.raises(ShardmillError, match="far beyond --max-record-size"):
        read("a.jsonl.zst", data, max_record_size="1MiB")


def test_an_xz_dictionary_must_fit_once_the_content_fills_it():
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 32 << 20}]
    budget = Budget(64 << 20)
    small, large = (lzma.compress(bytes(size), filters=filters) for size in (1000, 20 << 20))
    assert b"".join(decompress([small], "xz", "a.xz", budget)) == bytes(1000)
    with pytest.raises(ShardmillError, match=r"a\.xz was compressed with a long window, 32.* --worker-memory 0\.25GiB"):
        list(decompress([large], "xz", "a.xz", budget))
