"""Ranged GETs over one kept connection, in few system calls.

Each call gives up the GIL, and getting it back from a training loop costs more than the call. http.client makes
twice as many. This knows only the plain answer to a range, and raises OSError for any other.
"""

import re
import socket
import ssl
import struct
from urllib.parse import SplitResult

_LONGEST_HEAD = 16 << 10
_PORTS = {"http": 80, "https": 443}
_FIELD = re.compile(rb"\r\n(connection|content-length|content-range|transfer-encoding):[ \t]*([^\r/]*)")


class RangeConnection:
    def __init__(self, url: SplitResult, seconds: float, trust: ssl.SSLContext | None) -> None:
        """`seconds` is the longest silence to wait through. `trust` is for https."""
        port = _PORTS[url.scheme]
        self._host = url.netloc.removesuffix(f":{port}")
        self._socket = socket.create_connection((url.hostname, url.port or port), seconds)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if trust:
            self._socket = trust.wrap_socket(self._socket, server_hostname=url.hostname)
        else:  # the kernel keeps the time, which spares Python a poll before each call
            self._socket.setblocking(True)
            limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, limit)
        self._all_at_once = 0 if trust else socket.MSG_WAITALL
        self.reusable = True  # until the server says that it will take no more requests here

    def close(self) -> None:
        self._socket.close()

    def get(self, url: SplitResult, start: int, end: int) -> bytes:
        """After an error, the connection is good only for closing."""
        span = f"{start}-{end - 1}"
        request = f"GET {url.path}?{url.query} HTTP/1.1\r\nHost: {self._host}\r\nRange: bytes={span}\r\n\r\n"
        self._socket.sendall(request.encode())
        buffer = bytearray(_LONGEST_HEAD + end - start)
        view, have = memoryview(buffer), 0
        while (head := buffer.find(b"\r\n\r\n", 0, min(have, _LONGEST_HEAD))) < 0:
            have += self._receive(view[have:], 0)
        fields = dict(_FIELD.findall(bytes(view[:head]).lower()))
        self.reusable = b"close" not in fields.pop(b"connection", b"")
        expected = {b"content-length": b"%d" % (end - start), b"content-range": f"bytes {span}".encode()}
        stop = head + 4 + end - start
        if not buffer.startswith(b"HTTP/1.1 206") or fields != expected or have > stop:
            raise OSError("not the range that was asked for")
        while have < stop:
            have += self._receive(view[have:stop], self._all_at_once)
        return bytes(view[head + 4 : stop])

    def _receive(self, buffer: memoryview, flags: int) -> int:
        if not buffer or not (size := self._socket.recv_into(buffer, len(buffer), flags)):
            raise OSError("the answer was cut off, or its head has no end")
        return size
