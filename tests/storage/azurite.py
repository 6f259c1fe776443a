"""Microsoft's emulator of Blob Storage."""

import hmac
from base64 import b64decode, b64encode
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import quote, urlencode

from tests.storage import programs
from tests.support.loopback import free_port

ACCOUNT, KEY = "tests", b64encode(b"the key of the storage tests").decode()


@dataclass(frozen=True)
class Azurite:
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}/{ACCOUNT}"

    @property
    def sas(self):
        """A shared access signature for the whole account."""
        terms = {"sp": "rwdlac", "ss": "b", "srt": "sco", "st": "", "se": "2100-01-01T00:00:00Z"}
        terms |= {"sip": "", "spr": "", "sv": "2019-12-12"}
        text = "\n".join([ACCOUNT, *terms.values(), ""])
        terms["sig"] = b64encode(hmac.digest(b64decode(KEY), text.encode(), "sha256")).decode()
        return urlencode({name: value for name, value in terms.items() if value})

    def request(self, method, path, query="", headers=None):
        """Returns the status and the body."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            url = f"/{ACCOUNT}{quote(path)}?{self.sas}{query and '&'}{query}"
            connection.request(method, url, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def azurite(folder):
    server = Azurite(free_port())
    options = ["--blobHost", "127.0.0.1", "--blobPort", str(server.port), "--silent"]
    options += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with programs.running(
        [*programs.azurite(), *options],
        folder,
        lambda: server.request("GET", "/", "comp=list"),
        AZURITE_ACCOUNTS=f"{ACCOUNT}:{KEY}",
    ):
        yield server
