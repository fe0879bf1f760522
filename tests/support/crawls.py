"""Made-up web pages, and crawls of them."""

import gzip


def html(text, head=""):
    """A page whose main text is this, with a menu and a footer around it."""
    paragraphs = "".join(f"<p>{line}</p>" for line in text.split("\n"))
    menu = '<nav><ul><li><a href="/">Home</a></li><li><a href="/shop">Shop</a></li></ul></nav>'
    return (
        f"<!DOCTYPE html><html><head>{head}<script>var tracked = 1;</script></head>"
        f"<body>{menu}<main><article>{paragraphs}</article></main><footer>Imprint</footer></body></html>"
    )


def lines_of(text):
    """The libraries differ in the blank lines that they put between paragraphs."""
    return "\n".join(line for line in text.splitlines() if line)


def response(body, url="https://example.org/", status=200, content_type="text/html"):
    body = body.encode() if isinstance(body, str) else body
    header = f"Content-Type: {content_type}\r\n" if content_type else ""
    payload = f"HTTP/1.1 {status} OK\r\n{header}\r\n".encode() + body
    head = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: {url}\r\nWARC-Record-ID: <urn:{url}>\r\n"
        "WARC-Date: 2026-01-01T00:00:00Z\r\nContent-Type: application/http; msgtype=response\r\n"
        f"Content-Length: {len(payload)}\r\n\r\n"
    )
    return gzip.compress(head.encode() + payload + b"\r\n\r\n", mtime=0)


def funnel_of(built):
    """Each stage's documents in and out, and its drops by reason."""
    return {
        row.stage: (row.documents_in, row.documents_out, {loss.reason: loss.documents for loss in row.dropped})
        for row in built.manifest.funnel
    }
