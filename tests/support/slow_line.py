"""A line to a server on the loopback address, whose downloads share a limited rate."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

_PIECE_BYTES = 2**18


class _Line(ThreadingTCPServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.port, self.server_port = self.server_address[1], server_port
        self.downloaded, self._rate, self._free_at, self._lock = 0, None, 0, threading.Lock()

    @contextmanager
    def limited_to(self, bytes_per_second):
        """None sets no limit. `downloaded` counts the bytes since the block began."""
        self.downloaded, self._rate = 0, bytes_per_second
        try:
            yield
        finally:
            self._rate = None

    def wait_for_turn(self, size):
        with self._lock:
            self.downloaded += size
            if not self._rate:
                return
            # A sleep that overruns a little is made up for, and an idle time is not.
            self._free_at = max(self._free_at, time.monotonic() - 0.05) + size / self._rate
            delay = self._free_at - time.monotonic()
        time.sleep(max(0, delay))


class _Forwarder(BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.server_port)) as upstream:
            threading.Thread(target=_forward, args=(self.request, upstream), daemon=True).start()
            _forward(upstream, self.request, self.server.wait_for_turn)


def _forward(source, target, wait_for_turn=lambda size: None):
    with suppress(OSError):
        while piece := source.recv(_PIECE_BYTES):
            wait_for_turn(len(piece))
            target.sendall(piece)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@contextmanager
def slow_line(server_port):
    with _Line(server_port) as line:
        threading.Thread(target=line.serve_forever, daemon=True).start()
        try:
            yield line
        finally:
            line.shutdown()
