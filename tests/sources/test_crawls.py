import gzip

import pytest

from shardmill.errors import ShardmillError, UsageError
from tests.support.building import build, rows, write


def record(kind, body, url="https://example.org/a"):
    content_type = "application/http; msgtype=response" if kind == "response" else "text/plain"
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


TEXTS = ["Title\nWARC/1.0\r\n\r\nin a page", "long " * 300_000, "é"]
WET = [record("warcinfo", b"about"), *(record("conversion", t.encode(), f"u{n}") for n, t in enumerate(TEXTS))]


@pytest.mark.parametrize("store", [bytes, gzip.compress])
def test_a_wet_file_gives_each_page_with_its_url(read, store):
    found = read("crawl", b"".join(map(store, [*WET, record("conversion", b"\xff")])), keep=["text,url"])
    assert found.rows == [{"text": text, "url": f"u{n}"} for n, text in enumerate(TEXTS)]
    assert [reject.position for reject in found.rejects] == ["record 5"]


def test_an_oversized_page_is_rejected_alone(read):
    assert read("a.wet", b"".join(WET), max_record_size=1000).texts == TEXTS[::2]


@pytest.mark.parametrize("cut", [5, 40, 100, 200])
@pytest.mark.parametrize("store", [bytes, gzip.compress])
def test_a_cut_off_crawl_fails_the_build(read, cut, store):
    with pytest.raises(ShardmillError, match="cut off"):
        read("a.wet", store(WET[0] + WET[1]) + store(WET[2])[:cut])


def test_a_transform_that_makes_the_text_gets_urls_and_decoded_bodies(tmp_path, numbers):
    body = gzip.compress(b"<p>3 4</p>")
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
    responses = [b"HTTP/1.1 404 No\r\n\r\n<p>1 2</p>", head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)]
    source = write(
        tmp_path / "a.warc", record("request", b"GET /") + b"".join(record("response", r, "<u>") for r in responses)
    )
    with pytest.raises(UsageError, match="--transform"):
        build(source, tmp_path / "out", numbers, extract="none")
    code = write(tmp_path / "t.py", "f = lambda batch: {'text': [body[3:-4].decode() for body in batch['body']]}")
    build(source, tmp_path / "out", numbers, transform=f"{code}:f", keep=["url,status"])
    assert [list(row.values()) for row in rows(tmp_path / "out")] == [[[1, 2, 0], "u", 404], [[3, 4, 0], "u", 200]]
