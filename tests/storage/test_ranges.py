"""The range client, against a server that sends exactly the bytes that it is given."""

import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest

from shardmill.storage.ranges import RangeConnection
from tests.support.proxy import http_server

BODY = b"\r\n\r\n" + bytes(range(256)) * 400
START, END = 5, 5 + len(BODY)
HEAD = b"HTTP/1.1 206 Partial Content\r\ncontent-LENGTH: %d\r\nContent-Range: bytes 5-%d/999999\r\n\r\n" % (
    len(BODY),
    END - 1,
)


@contextmanager
def answering(*ranges, close=False):
    """Yields a function that asks for the range, and the requests that arrived."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            requests.append((self.path, self.headers["Range"], self.client_address))
            self.close_connection = close
            for piece in ranges:
                self.wfile.write(piece)
                time.sleep(0.01)

    with http_server(Handler) as address:
        url = urlsplit(f"{address}/a%20b?c=d")
        with closing(RangeConnection(url, 2, None)) as connection:
            yield lambda: connection.get(url, START, END), requests


@pytest.mark.parametrize("cut", [0, 3, len(HEAD) - 2, len(HEAD), len(HEAD) + 70_000])
def test_an_answer_may_arrive_in_pieces_and_the_connection_is_kept(cut):
    with answering((HEAD + BODY)[:cut], (HEAD + BODY)[cut:]) as (get, requests):
        assert [get(), get()] == [BODY, BODY]
    assert requests == [("/a%20b?c=d", f"bytes=5-{END - 1}", requests[0][2])] * 2


def test_a_server_may_say_that_it_keeps_the_connection():
    with answering(HEAD[:-2] + b"Connection: keep-alive\r\n\r\n" + BODY) as (get, _):
        assert [get(), get()] == [BODY, BODY]


OTHERS = {
    "the whole file": HEAD.replace(b"206", b"200") + BODY,
    "another range": HEAD.replace(b"bytes 5-", b"bytes 4-") + BODY,
    "no length": HEAD.replace(b"content-LENGTH", b"other") + BODY,
    "chunks": HEAD[:-2] + b"Transfer-Encoding: chunked\r\n\r\n" + BODY,
    "an endless head": b"x" * 200_000,
    "half a head": HEAD[:20],
    "half a body": HEAD + BODY[:50_000],
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_answer_is_an_error(name):
    with answering(OTHERS[name], close=True) as (get, _), pytest.raises(OSError, match=r"not the range|cut off"):
        get()


@pytest.mark.parametrize("sent", [b"", HEAD + BODY[:10]], ids=["at once", "in the body"])
def test_a_server_that_falls_silent_is_given_up_on(sent):
    with answering(sent) as (get, _), pytest.raises(BlockingIOError):
        get()
