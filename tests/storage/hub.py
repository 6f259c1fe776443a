"""Enough of the Hugging Face Hub for one repository, answering as its client expects."""

import hashlib
import json
import math
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote

from huggingface_hub import constants
from huggingface_hub.utils import _http

from tests.support.loopback import Handler, serving

REPOSITORY, TOKEN = "maker/tiny", "hf_the_token_of_the_storage_tests"
COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40
PAGE = 2
WINDOW_SECONDS = 300


@dataclass
class Hub:
    files: dict[str, bytes]
    endpoint: str = ""
    branches: dict[str, str] = field(default_factory=lambda: {"main": COMMIT})
    access: str = "public"
    """Or private, or gated."""
    serves: str = "ranges"
    """Or `whole files`, as some mirrors do, or `redirects` to its CDN, as the Hub itself does."""
    troubles: list[int] = field(default_factory=list)
    """The statuses of the next answers."""
    cuts: list[int] = field(default_factory=list)
    """After how many bytes the connections of the next range requests are lost."""
    quota: float = math.inf
    """The requests that it takes in one window, which a client's sleep ends."""
    used: int = 0
    requests: list[str] = field(default_factory=list)
    limited: list[str] = field(default_factory=list)
    """Those of `requests` that the quota refused."""
    waits: list[float] = field(default_factory=list)
    """The seconds for which the Hub's client would have slept."""
    cdn: str = ""
    cdn_requests: list[dict] = field(default_factory=list)
    """The headers of each."""
    signature_life: float = math.inf
    """A signed URL expires after this many requests to the CDN."""
    xet_hashes: dict[str, str] = field(default_factory=dict)

    def sleep(self, seconds):
        self.waits.append(seconds)
        if seconds >= WINDOW_SECONDS:
            self.used = 0

    def reply(self, url, headers):
        self.requests.append(url)
        self.used += 1
        if self.used > self.quota:
            self.limited.append(url)
            kind = "api" if url.startswith("/api/") else "resolvers"
            policy = f'"fixed window";"{kind}";q={self.quota};w={WINDOW_SECONDS}'
            limit = f'"{kind}";r=0;t={WINDOW_SECONDS}'
            return 429, {"RateLimit": limit, "RateLimit-Policy": policy}, b""
        if self.troubles:
            return self.troubles.pop(0), {"Retry-After": "30"}, b""
        path, _, query = url.partition("?")
        repository = rf"(?:/api/(?:models|datasets)|/datasets)?/{REPOSITORY}"
        found = re.fullmatch(rf"{repository}/([\w-]+)/([^/]+)/?(.*)", path)
        known = headers["Authorization"] == f"Bearer {TOKEN}"
        if not found or (self.access == "private" and not known):
            return 401, {}, b""
        kind, revision, name = map(unquote, found.groups())
        commit = self.branches.get(revision, revision)
        if commit not in (COMMIT, OTHER_COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind == "revision":
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": commit}).encode()
        if kind == "tree":
            return self._page(path, int(parse_qs(query).get("cursor", [0])[0]))
        if kind == "xet-read-token":
            grant = {"X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": 2**32}
            return 200, grant | {"X-Xet-Cas-Url": self.cdn}, b"{}"
        if self.access == "gated" and not known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        return self._resolve(commit, name, headers)

    def reply_as_cdn(self, url, headers):
        self.cdn_requests.append(dict(headers))
        path, _, query = url.partition("?")
        if path.startswith("/v2/"):
            return 404, {}, b""
        if path.startswith("/v1/reconstructions/"):
            return self._reconstruction(path.rpartition("/")[2], headers)
        if path.startswith("/xorbs/"):
            return 206, {}, _xorb(self.files[unquote(path.removeprefix("/xorbs/"))])
        signed = {key: values[0] for key, values in parse_qs(query).items()}
        is_expired = len(self.cdn_requests) > float(signed["Expires"])
        if is_expired or signed.get("Range", headers["Range"]) != headers["Range"]:
            return 403, {}, b""
        return self._content(unquote(path[1:]), headers, {})

    def _resolve(self, commit, name, headers):
        content = self.files[name]
        about = {"X-Repo-Commit": commit, "ETag": _sha256(content)}
        if self.serves != "redirects" or not name.endswith(".safetensors"):
            return self._content(name, headers, about)
        signed = f"Expires={len(self.cdn_requests) + self.signature_life}"
        if headers["Range"]:
            signed += f"&Range={quote(headers['Range'])}"
        about |= {"X-Linked-Etag": about["ETag"], "X-Linked-Size": len(content)}
        if name in self.xet_hashes:
            route = f"{self.endpoint}/api/models/{REPOSITORY}/xet-read-token/{commit}"
            about |= {"X-Xet-Hash": self.xet_hashes[name], "X-Xet-Refresh-Route": route}
        return 302, about | {"Location": f"{self.cdn}/{quote(name)}?{signed}"}, b""

    def _content(self, name, headers, about):
        content = self.files[name]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or "")
        if not span or self.serves == "whole files":
            return 200, about, content
        piece = memoryview(content)[int(span[1]) : int(span[2]) + 1]
        sent = piece[: self.cuts.pop(0)] if self.cuts else piece
        return 206, about | {"Content-Length": len(piece)}, sent

    def _reconstruction(self, xet_hash, headers):
        """Each file is one chunk of one xorb, in the terms of Xet's download protocol."""
        [name] = [name for name, each in self.xet_hashes.items() if each == xet_hash]
        content, chunks = self.files[name], {"start": 0, "end": 1}
        if not (headers["Range"] or "bytes=0-").startswith("bytes=0-"):
            return 416, {}, b""
        term = {"hash": xet_hash, "unpacked_length": len(content), "range": chunks}
        place = {"url": f"{self.cdn}/xorbs/{quote(name)}", "range": chunks}
        place["url_range"] = {"start": 0, "end": len(_xorb(content)) - 1}
        answer = {"offset_into_first_range": 0, "terms": [term], "fetch_info": {xet_hash: [place]}}
        return 200, {}, json.dumps(answer).encode()

    def _page(self, path, first):
        entries = [{"type": "directory", "path": "docs", "size": 0, "oid": "0" * 40}]
        for name, content in self.files.items():
            entries.append({"type": "file", "path": name, "size": len(content), "oid": "0" * 40})
            if name.endswith(".safetensors"):
                lfs = {"oid": _sha256(content), "size": len(content), "pointerSize": 134}
                entries[-1]["lfs"] = lfs
        following = f'<{self.endpoint}{path}?cursor={first + PAGE}>; rel="next"'
        link = {"Link": following} if first + PAGE < len(entries) else {}
        return 200, link, json.dumps(entries[first : first + PAGE]).encode()


@cache
def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _xorb(content):
    """An uncompressed chunk: its version, stored size, compression and size, then its bytes."""
    return (b"\0" + len(content).to_bytes(3, "little")) * 2 + content


@contextmanager
def stand_in(files, tls=None):
    """`tls` is a server's SSLContext."""
    hub, lock = Hub(files), threading.Lock()

    def handler(reply):
        class Asking(Handler):
            def setup(self):
                if tls:
                    self.request = tls.wrap_socket(self.request, server_side=True)
                super().setup()

            def finish(self):
                super().finish()
                self.request.close()

            def reply(self, _):
                with lock:
                    return reply(self.path, self.headers)

        return Asking

    with serving(handler(hub.reply)) as endpoint, serving(handler(hub.reply_as_cdn)) as cdn:
        scheme = "https:" if tls else "http:"
        hub.endpoint, hub.cdn = (url.replace("http:", scheme) for url in (endpoint, cdn))
        yield hub


def point_client_at(monkeypatch, home, endpoint):
    """What HF_ENDPOINT and HF_HOME do. The client reads them only when it is imported."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@contextmanager
def as_the_hub(monkeypatch, home, files, tls=None):
    """Yields a stand-in that the client asks, and that takes the place of its sleeps."""
    with stand_in(files, tls) as hub:
        monkeypatch.delenv("HF_TOKEN", raising=False)
        point_client_at(monkeypatch, home, hub.endpoint)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=hub.sleep))
        yield hub
