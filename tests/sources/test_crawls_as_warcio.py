"""Generated crawls give the pages that warcio reads from them."""

import gzip
import io
import random
import zlib

import brotli
import pytest
from warcio.archiveiterator import ArchiveIterator

from shardmill.errors import ShardmillError
from shardmill.sources.compression import zstd
from tests.support.building import build, rows, write

KEEP = ["url,status:int64,content_type:string,body:binary"]
NOTES = [
    ("response", "dns:example.test"),
    ("response", "whois://example.test"),
    ("resource", "urn:pageinfo:http://example.test/"),
    ("resource", "<metadata://gnu.org/software/wget/warc/wget.log>"),
    ("request", "http://example.test/"),
    ("revisit", "http://example.test/"),
    ("metadata", "http://example.test/"),
]
ENCODERS = {
    "gzip": gzip.compress,
    "x-gzip": gzip.compress,
    "deflate": zlib.compress,
    "Deflate": lambda page: zlib.compress(page, wbits=-15),
    "none": bytes,
    "utf-8": bytes,
}


def record(payload, kind="response", url="http://example.test/", *, more=(), end="\r\n", version="1.0"):
    lines = [f"WARC/{version}", f"WARC-Type: {kind}", f"WARC-Target-URI: {url}", *more]
    return end.join([*lines, f"Content-Length: {len(payload)}", "", ""]).encode() + payload + 2 * end.encode()


def response(body, *headers, status=200, end="\r\n"):
    return end.join([f"HTTP/1.1 {status} Fine", *headers, "", ""]).encode() + body


def chunked(body, size):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n"


def random_response(generator):
    words = generator.choices(
        ["mill", "é", "\r\n", "\n\n", "WARC/1.0\r\n", "7\r\n"], k=generator.choice([3, 300, 30_000])
    )
    # warcio would lose a first line as short as "<p>", which passes for the start of Deflate.
    body = f"<!DOCTYPE html>{' '.join(words)}".encode()
    headers = [generator.choice(["Content-Type: text/html", "content-type:text/plain; charset=utf-8", "Server: x"])]
    if encoding := generator.choice([*ENCODERS, None]):
        headers.append(f"Content-Encoding: {encoding}")
        if generator.random() < 0.6:  # Otherwise the crawler has decoded it.
            body = ENCODERS[encoding](body)
    if generator.random() < 0.5:
        headers.append("Transfer-Encoding: chunked")
        if generator.random() < 0.6:
            body = chunked(body, generator.choice([50, 5000]))
    return response(body, *headers, status=generator.choice([200, 404]), end=generator.choice(["\r\n", "\n"]))


def random_warc(generator):
    records = [record(b"software: test", "warcinfo", version=generator.choice(["1.0", "1.1", "0.18"]))]
    for number in range(40):
        end = generator.choice(["\r\n", "\r\n", "\n"])
        if generator.random() < 0.3:
            records.append(record(response(b"a note"), *generator.choice(NOTES), end=end))
        records.append(record(random_response(generator), url=f"https://example.test/{number}", end=end))
    return records


def random_arc(generator):
    about = b"1 0 Test\nURL IP-address Archive-date Content-type Archive-length\n"
    contents = {"filedesc://test.arc": about, "dns:example.test": b"a note"}
    contents |= {f"http://example.test/{number}": random_response(generator) for number in range(20)}
    return [
        f"{url} 192.0.2.1 20080430204825 text/html {len(content)}\n".encode() + content + b"\n"
        for url, content in contents.items()
    ]


def pages_by_warcio(data):
    pages = []
    for found in ArchiveIterator(io.BytesIO(data), arc2warc=True):
        if found.rec_type == "response" and found.http_headers:
            page = {
                "url": found.rec_headers["WARC-Target-URI"],
                "status": int(found.http_headers.get_statuscode()),
                "content_type": found.http_headers["Content-Type"],
                "body": found.content_stream().read(),
            }
            pages.append(page)
    return pages


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
@pytest.mark.parametrize("generate", [random_warc, random_arc])
def test_a_crawl_gives_the_pages_that_warcio_reads(read, generate, seed):
    store = gzip.compress if seed % 2 else bytes
    data = b"".join(map(store, generate(random.Random(seed))))
    expected = pages_by_warcio(data)
    assert len(expected) >= 20
    assert read("crawl", data, keep=KEEP).rows == expected


@pytest.mark.parametrize("store_dictionary", [bytes, zstd.compress])
def test_a_zstd_crawl_may_start_with_its_dictionary(read, store_dictionary):
    records = random_warc(random.Random(0))
    dictionary = zstd.train_dict([one[:500] for one in records] * 4, 2000)
    stored = store_dictionary(dictionary.dict_content)
    data = b"\x5d\x2a\x4d\x18" + len(stored).to_bytes(4, "little") + stored
    data += b"".join(zstd.compress(one, zstd_dict=dictionary) for one in records)
    assert read("a.warc.zst", data, keep=KEEP).rows == pages_by_warcio(b"".join(records))


@pytest.mark.parametrize(
    "page", [b"", b";", b"3", b"2024\r\nwas a year", b"0\r\nis none", b"\x89PNG\r\n\x1a\n\0", b"a" * 999]
)
def test_a_body_is_the_same_whether_or_not_the_crawler_decoded_it(read, page):
    encoders = {**ENCODERS, "br": brotli.compress, "zstd": zstd.compress}
    responses = [response(body, "Transfer-Encoding: chunked") for body in (page, chunked(page, 3))]
    for name, encode in encoders.items():
        responses += [response(body, f"Content-Encoding: {name}") for body in (page, encode(page + b"!"))]
    bodies = [row["body"] for row in read("a.warc", b"".join(map(record, responses)), keep=KEEP).rows]
    assert bodies == [page, page] + [page, page + b"!"] * len(encoders)


def test_a_body_that_was_cut_short_gives_its_start(read):
    page = random.Random(0).randbytes(2000)
    stored = response(chunked(gzip.compress(page), 5000), "Content-Encoding: gzip", "Transfer-Encoding: chunked")
    [row] = read("a.warc", record(stored[:1000], more=["WARC-Truncated: length"]), keep=KEEP).rows
    assert len(row["body"]) > 800
    assert page.startswith(row["body"])


def test_a_damaged_or_oversized_or_segmented_page_is_rejected_alone(read):
    bad = [
        record(response(gzip.compress(b"page")[:10] + b"\xff" * 9, "Content-Encoding: gzip")),
        record(response(b"1\r\na\r\nno size\r\n", "Transfer-Encoding: chunked")),
        record(response(gzip.compress(bytes(10**5)), "Content-Encoding: gzip")),
        record(response(brotli.compress(bytes(10**6)), "Content-Encoding: br")),
        record(response(b"half"), more=["WARC-Segment-Number: 1"]),
    ]
    found = read("a.warc", b"".join([*bad, record(response(b"good"))]), keep=KEEP, max_record_size=1000)
    assert [row["body"] for row in found.rows] == [b"good"]
    assert len(found.rejects) == len(bad)


@pytest.mark.parametrize("end", ["\r\n", "\n"])
def test_anything_between_records_fails_the_build(read, end):
    whole = record(response(b"page"), end=end)
    with pytest.raises(ShardmillError, match="at record 2"):
        read("a.warc", whole + b"junk\n" + whole, keep=KEEP)


def test_an_interim_response_is_no_page(tmp_path):
    source = write(tmp_path / "a.warc", record(b"HTTP/1.1 100 Continue\r\n\r\n" + response(b"page")))
    build(source, tmp_path / "out", keep=["status,body"])
    assert rows(tmp_path / "out") == [{"status": 200, "body": b"page"}]
