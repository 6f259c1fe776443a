"""MinIO, and a client for it. Locations are written `s3://bucket/key`."""

import contextlib
import uuid

from tests.support.commands import run

from . import daemons, network
from .paths import STATE


class S3:
    """Pods and `Cluster.run` reach `endpoint`. The test's own process is outside the network."""

    access_key = "testbed"
    secret_key = "testbed-secret"
    region = "us-east-1"

    def __init__(self, name, port):
        self._name, self._address = name, f"{network.HUB_ADDRESS}:{port}"
        self.endpoint = f"http://{self._address}"

    @property
    def credentials(self):
        """The usual environment variables, for a Secret's `stringData` or a command's `env`."""
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
        }

    def make_bucket(self):
        """Make an empty bucket with a name of its own, and return its URI."""
        uri = f"s3://test-{uuid.uuid4().hex[:8]}"
        self._rclone("mkdir", _remote(uri))
        return uri

    def upload(self, path, uri):
        """Copy a file to a key, or a folder's files to a prefix."""
        self._rclone("copyto", "--copy-links", path, _remote(uri))

    def download(self, uri, path):
        """Copy a key to a file, or the keys under a prefix to a folder, and return `path`."""
        self._rclone("copyto", _remote(uri), path)
        return path

    def list(self, uri):
        """The keys under a prefix, relative to it."""
        listing = self._rclone("lsf", "--recursive", "--files-only", _remote(uri))
        return sorted(listing.stdout.splitlines())

    @contextlib.contextmanager
    def stopped(self):
        """An outage: connections are refused inside the block, and the objects survive it."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def stop(self):
        daemons.stop(self._name)

    def start(self):
        server = ["minio", "server", f"--address={self._address}", STATE / self._name]
        daemons.start(
            self._name,
            [*network.inside(), *server],
            MINIO_ROOT_USER=self.access_key,
            MINIO_ROOT_PASSWORD=self.secret_key,
            MINIO_BROWSER="off",
            MINIO_CALLHOME_ENABLE="off",
            MINIO_UPDATE="off",
        )
        daemons.wait_for(self._name, lambda: self._rclone("lsd", "--low-level-retries=1", "minio:"))

    def _rclone(self, *args):
        env = daemons.environment(
            RCLONE_CONFIG="",
            RCLONE_CONFIG_MINIO_TYPE="s3",
            RCLONE_CONFIG_MINIO_PROVIDER="Minio",
            RCLONE_CONFIG_MINIO_ENDPOINT=self.endpoint,
            RCLONE_CONFIG_MINIO_ACCESS_KEY_ID=self.access_key,
            RCLONE_CONFIG_MINIO_SECRET_ACCESS_KEY=self.secret_key,
        )
        return run([*network.inside(), "rclone", *args], env=env)


def _remote(uri):
    return "minio:" + uri.removeprefix("s3://")
