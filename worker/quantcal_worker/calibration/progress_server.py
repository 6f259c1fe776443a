"""Serves a calibration's progress over HTTP, for the operator to put in the job's status."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from quantcal_api.outcome import Cause
from quantcal_api.progress import PROGRESS_PATH, Progress
from quantcal_worker.common.errors import StageError


@contextmanager
def serve_progress(port: int, read: Callable[[], Progress]) -> Iterator[None]:
    try:
        server = _Server(port, read)
    except OSError as error:
        raise StageError(
            Cause.WORKER_FAULT, f"cannot serve progress on port {port}: {error.strerror}"
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    """This is a plain TCP server, because HTTPServer would ask DNS for its own name."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, port: int, read: Callable[[], Progress]) -> None:
        self.read = read
        self.address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        super().__init__(("", port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        super().server_bind()

    def handle_error(self, *_: Any) -> None:
        """Ignores a client that hangs up."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        if self.path != PROGRESS_PATH:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        body = self.server.read().model_dump_json(exclude_none=True).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Logs nothing, because the operator asks every few seconds."""
