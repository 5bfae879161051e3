"""A server that is not kvbaton, and that misbehaves to order."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.server.conftest import served, servers  # noqa: F401


class Handler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, so its streams are not chunked, and end with the connection."""

    def log_message(self, *_):
        pass

    def reply(self, status, content=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content)

    def event(self, **chunk):
        data = f"data: {json.dumps(chunk)}\r\n\r\n".encode()
        self.wfile.write(data[:9])
        self.wfile.write(data[9:])

    def do_GET(self):
        self.reply(200, b'{"data": [{"id": "peer"}]}')

    def do_POST(self):
        peer, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        peer.journal.append(peer)
        peer.bodies.append(body)
        fault = peer.faults.pop(0) if peer.faults else None
        if fault == "refuse" or peer.unknown_field in body:
            return self.reply(429, b"not \x1b[2Jnow")
        if fault == "hang up":
            return None
        self.reply(200, b": waiting\n\n")
        count = 2 if fault == "stop early" else body["max_tokens"]
        for number in range(1, count + 1):
            self.event(choices=[{"text": "x", "finish_reason": "length" if number == count else None}])
            if number == 1 and fault == "stall":
                time.sleep(0.3)
            elif fault == "cut":
                return None
            elif fault == "error":
                return self.event(error={"message": "out of memory"})
            elif fault == "garbage":
                return self.wfile.write(b"data: {]\n\n")
        return self.event(choices=[], usage={"completion_tokens": count})


class Peer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, journal):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.journal = f"http://127.0.0.1:{self.server_port}", journal
        self.bodies, self.faults, self.unknown_field = [], [], None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """The load generator hangs up on streams that it has given up."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def peer():
    with Peer([]) as peer:
        yield peer
