"""A loopback proxy in front of the test's own S3 server, which delays, refuses or cuts requests."""

import http.client
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = (500, 503, "reset", "cut", "lost")
"""Two statuses; a connection closed at once; half a response; a request that got through with no response."""
_CODES = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}


@contextmanager
def proxy(endpoint, choose=lambda method, path: None, delay=0.0, tls=None):
    """`choose` returns a fault, 403, or None. `tls` is a server's SSL context. Yields the proxy's address."""
    local = threading.local()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_):
            pass

        def handle(self):
            with suppress(OSError):
                super().handle()

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = choose(self.command, self.path)
            time.sleep(delay)
            if fault in _CODES:
                error = f"<Error><Code>{_CODES[fault]}</Code><Message>{_CODES[fault]}</Message></Error>".encode()
                return self.answer(fault, [("Content-Length", len(error))], b"" if self.command == "HEAD" else error)
            self.close_connection = fault is not None
            if fault == "reset":
                return None
            if not hasattr(local, "upstream"):
                local.upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"))
            local.upstream.request(
                self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
            )
            response = local.upstream.getresponse()
            data = response.read()
            dropped = ("transfer-encoding", "connection", *(() if self.command == "HEAD" else ("content-length",)))
            headers = [(k, v) for k, v in response.getheaders() if k.lower() not in dropped]
            headers += [] if self.command == "HEAD" else [("Content-Length", len(data))]
            if fault != "lost":
                self.answer(response.status, headers, data[: len(data) // 2] if fault == "cut" else data)
            return None

        def answer(self, status, headers, data):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    with http_server(Handler, tls) as address:
        yield address


@contextmanager
def http_server(handler, tls=None):
    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
