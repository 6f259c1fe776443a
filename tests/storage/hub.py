"""Enough of the Hugging Face Hub for one repository, answering as its client expects."""

import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote

from tests.support.loopback import Handler, serving

REPOSITORY, TOKEN = "maker/tiny", "hf_the_token_of_the_storage_tests"
COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40
PAGE = 2


@dataclass
class Hub:
    files: dict[str, bytes]
    endpoint: str = ""
    branches: dict[str, str] = field(default_factory=lambda: {"main": COMMIT})
    access: str = "public"
    """Or private, or gated."""
    troubles: list[int] = field(default_factory=list)
    """The statuses of the next answers."""
    requests: list[str] = field(default_factory=list)

    def reply(self, url, headers):
        self.requests.append(url)
        if self.troubles:
            return self.troubles.pop(0), {"Retry-After": "30"}, b""
        path, _, query = url.partition("?")
        found = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}/(\w+)/([^/]+)/?(.*)", path)
        known = headers["Authorization"] == f"Bearer {TOKEN}"
        if not found or (self.access == "private" and not known):
            return 401, {}, b""
        kind, revision, name = map(unquote, found.groups())
        commit = self.branches.get(revision, revision)
        if commit not in (COMMIT, OTHER_COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind == "revision":
            return 200, {}, json.dumps({"sha": commit}).encode()
        if kind == "tree":
            return self._page(path, int(parse_qs(query).get("cursor", [0])[0]))
        if self.access == "gated" and not known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        content = self.files[name]
        about = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or ""):
            return 206, about, content[int(span[1]) : int(span[2]) + 1]
        return 200, about, content

    def _page(self, path, first):
        entries = [{"type": "directory", "path": "docs", "size": 0}]
        entries += [{"type": "file", "path": n, "size": len(c)} for n, c in self.files.items()]
        following = f'<{self.endpoint}{path}?cursor={first + PAGE}>; rel="next"'
        link = {"Link": following} if first + PAGE < len(entries) else {}
        return 200, link, json.dumps(entries[first : first + PAGE]).encode()


@contextmanager
def stand_in(files):
    hub = Hub(files)

    class Asking(Handler):
        def reply(self, _):
            return hub.reply(self.path, self.headers)

    with serving(Asking) as hub.endpoint:
        yield hub
