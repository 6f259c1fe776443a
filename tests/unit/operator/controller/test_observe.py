import http.server
import threading

import pytest

from quantcal_api.progress import Progress
from quantcal_operator.controller.observe import ask_driver


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b'HTTP/1.0 200 OK\r\n\r\n{"samplesDone": 5}', Progress(samples_done=5)),
        (b'HTTP/1.0 200 OK\r\n\r\n{"samplesDone": 5, "new": 1}', Progress(samples_done=5)),
        (b'HTTP/1.0 200 OK\r\n\r\n{"samplesDone": -1}', None),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b" " * 5000 + b'{"samplesDone": 5}', None),
        (b"not HTTP", None),
    ],
    ids=["sound", "from a newer worker", "out of range", "too long", "garbage"],
)
def test_only_a_sound_answer_from_the_driver_is_taken(answer, expected):
    class Driver(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(answer)

    with http.server.HTTPServer(("127.0.0.1", 0), Driver) as server:
        threading.Thread(target=server.handle_request).start()
        assert ask_driver(*server.server_address) == expected
