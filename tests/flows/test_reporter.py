"""Which failures of a report are tried again at once, before Prefect's slower retries."""

from http.server import BaseHTTPRequestHandler

import httpx
import pytest

from shardmill.flows.sender import _try_briefly
from tests.support.proxy import http_server


@pytest.mark.parametrize(
    ("statuses", "is_sent"), [([200], True), ([503, 503, 200], True), ([503] * 4, False), ([422], False)]
)
def test_only_a_busy_server_is_asked_again_soon(statuses, is_sent):
    left = list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_response_only(left.pop(0) if left else 200)
            self.end_headers()

    asked = []
    with http_server(Handler) as address:
        assert _try_briefly(lambda: httpx.post(address, trust_env=False).raise_for_status()) == is_sent
    assert len(asked) == len(statuses)
