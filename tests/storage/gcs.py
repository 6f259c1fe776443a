"""GCS's XML API, as a front to MinIO, whose API it follows but for a few headers.

obstore speaks only that API, of which fake-gcs-server has neither the uploads nor the conditions.
"""

import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote

from tests.support.loopback import Handler, serving

TOKEN = "the-token-of-the-storage-tests"
PAGE = 20
_PASSED_ON = ("Range", "If-Match")
_PASSED_BACK = ("ETag", "Last-Modified", "Content-Range", "Content-Length")


@contextmanager
def gcs(minio):
    written = {}

    class Front(Handler):
        def reply(self, body):
            path, _, query = self.path.partition("?")
            path, query = unquote(path), parse_qsl(query, keep_blank_values=True)
            token = self.headers["Authorization"]
            if token != f"Bearer {TOKEN}" and (token or not path.startswith("/public")):
                return 401 if token else 403, {}, b""
            if self.command == "PUT" and not query:
                # GCS takes one write a second to an object.
                if time.monotonic() - written.get(path, -1) < 1:
                    return 429, {}, b""
                written[path] = time.monotonic()
            if ("list-type", "2") in query:
                query.append(("max-keys", str(PAGE)))
            headers = {name: self.headers[name] for name in _PASSED_ON if name in self.headers}
            if self.headers["x-goog-if-generation-match"] == "0":
                headers["If-None-Match"] = "*"
            status, back, content = minio.request(self.command, path, query, body, headers)
            return status, {name: back[name] for name in _PASSED_BACK if name in back}, content

    with serving(Front) as endpoint:
        yield endpoint
