"""MinIO over TLS, with a CA of its own. Requests to it are signed here, without obstore."""

import hashlib
import hmac
import ssl
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import quote

from tests.storage.programs import program, running
from tests.support.commands import run
from tests.support.loopback import free_port

KEY_ID, SECRET = "storage-tests", "storage-tests-secret"


@dataclass(frozen=True)
class Minio:
    port: int
    ca_file: Path

    @property
    def endpoint(self):
        return f"https://127.0.0.1:{self.port}"

    def request(self, method, path, query=(), body=b"", headers=None):
        """Returns the status, the headers and the body."""
        path = quote(path)
        query = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query))
        signed = _signed(method, path, query, f"127.0.0.1:{self.port}")
        context = ssl.create_default_context(cafile=self.ca_file)
        with closing(HTTPSConnection("127.0.0.1", self.port, context=context)) as connection:
            connection.request(method, f"{path}?{query}", body, signed | (headers or {}))
            response = connection.getresponse()
            return response.status, response.headers, response.read()


@contextmanager
def minio(folder):
    server = Minio(free_port(), certify(folder))
    command = [program("minio"), "server", f"--address=127.0.0.1:{server.port}"]
    with running(
        [*command, "--certs-dir", folder / "certs", folder / "data"],
        folder,
        lambda: server.request("GET", "/")[0] == 200,
        MINIO_ROOT_USER=KEY_ID,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
        MINIO_UPDATE="off",
    ):
        yield server


def certify(folder):
    (folder / "certs").mkdir()
    ca, ca_key = folder / "ca.pem", folder / "ca.key"
    new = [program("openssl"), "req", "-x509", "-noenc", "-newkey", "ec"]
    new += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-subj", "/CN=storage tests", "-addext", "keyUsage=keyCertSign"]
    run([*new, *authority, "-keyout", ca_key, "-out", ca])
    server = ["-subj", "/CN=minio", "-CA", ca, "-CAkey", ca_key]
    server += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    files = ["-keyout", folder / "certs/private.key", "-out", folder / "certs/public.crt"]
    run([*new, *server, *files])
    return ca


def _signed(method, path, query, host):
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {"host": host, "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    names, scope = ";".join(headers), f"{now[:8]}/us-east-1/s3/aws4_request"
    lines = [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join([method, path, query, *lines, "", names, "UNSIGNED-PAYLOAD"])
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    key = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    signature = f"Credential={KEY_ID}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return headers | {"Authorization": f"AWS4-HMAC-SHA256 {signature}"}
