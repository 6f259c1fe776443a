"""HTTP servers on the loopback address, for stand-ins of real services."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class Handler(BaseHTTPRequestHandler):
    def reply(self, body):
        """The status, the headers and the content."""
        raise NotImplementedError

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, content = self.reply(body)
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def switched_off(handler=Handler):
    """Yields the endpoint, which refuses connections until the function beside it is called."""
    with ThreadingTCPServer(("127.0.0.1", 0), handler, bind_and_activate=False) as server:
        server.request_queue_size = socket.SOMAXCONN
        server.server_bind()
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)

        def switch_on():
            server.server_activate()
            thread.start()

        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", switch_on
        finally:
            if thread.is_alive():
                server.shutdown()


@contextmanager
def serving(handler):
    """Yields the endpoint."""
    with switched_off(handler) as (endpoint, switch_on):
        switch_on()
        yield endpoint


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
