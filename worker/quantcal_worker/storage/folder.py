"""A `Folder` reads and writes files in the same way on a disk and in an object store."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from obstore import exceptions
from pydantic import BaseModel, ValidationError

from quantcal_api.spec import Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.packing import spans
from quantcal_worker.storage import atomic_files, backend
from quantcal_worker.storage.address import BucketAddress, parse
from quantcal_worker.storage.backend import Backend, File
from quantcal_worker.storage.bucket import Bucket
from quantcal_worker.storage.connection import Connection
from quantcal_worker.storage.failures import diagnose, is_missing_file
from quantcal_worker.storage.local import Local

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Folder:
    """Reading a file that is not there raises FileNotFoundError."""

    uri: str
    backend: Backend
    prefix: str

    @classmethod
    def open(cls, uri: str, settings: Storage) -> Self:
        with _as_stage_errors(uri, None):
            address, prefix = parse(uri)
            store = Bucket(Connection.to(address, settings)) if address else Local()
        return cls(uri.rstrip("/") or "/", store, prefix.strip("/"))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.uri}/{name}", self.backend, self._key(name))

    @property
    def path(self) -> Path | None:
        """Where the folder is on this machine, unless it is in an object store."""
        return None if self._connection else Path("/", self.prefix)

    def is_within(self, other: "Folder") -> bool:
        if self.path and other.path:
            return self.path.resolve().is_relative_to(other.path.resolve())
        if not (self._bucket and other._bucket and self._bucket.may_be(other._bucket)):
            return False
        return Path("/", self.prefix).is_relative_to(Path("/", other.prefix))

    def files(self, *, recursive: bool = False) -> dict[str, File]:
        """Lists the files by relative path. Hidden folders, such as .git, are left out."""
        with _as_stage_errors(self.uri, self._connection):
            return self.backend.files(self.prefix, recursive=recursive)

    def read(self, name: str) -> bytes:
        return b"".join(self.stream(name))

    def read_model(self, name: str, model: type[_Model]) -> _Model | None:
        """Returns None if the JSON file is missing or damaged."""
        try:
            return model.model_validate_json(self.read(name))
        except (FileNotFoundError, ValidationError):
            return None

    def read_range(self, name: str, start: int, end: int) -> memoryview:
        with self._errors_of(name):
            return self.backend.read_range(self._key(name), start, end)

    def stream(self, name: str) -> Iterator[bytes]:
        """Fails rather than join the parts of two versions of the file."""
        with self._errors_of(name):
            yield from self.backend.stream(self._key(name))

    def write(self, name: str, content: bytes) -> None:
        with self._errors_of(name):
            self.backend.write(self._key(name), content)

    def write_stream(self, name: str, content: Iterable[bytes | memoryview]) -> None:
        """Writes a file in bounded memory. Whatever `content` raises is passed on unchanged."""
        failures: list[Exception] = []

        def parts() -> Iterator[memoryview]:
            try:
                for piece in (memoryview(each) for each in content):
                    for span in spans(len(piece), backend.REQUEST_BYTES):
                        yield piece[span.start : span.stop]
            except Exception as error:
                failures.append(error)
                raise

        try:
            with self._errors_of(name):
                self.backend.write_stream(self._key(name), parts())
        except Exception as error:
            raise failures[0] if failures else error from None

    def create(self, name: str, content: bytes) -> bytes:
        """Writes the file unless it exists, and returns what it then holds."""
        with self._errors_of(name):
            return self.backend.create(self._key(name), content)

    def delete(self, names: Iterable[str]) -> None:
        """Deletes in the order given. A file that is already gone is no error."""
        for name in names:
            with suppress(FileNotFoundError), self._errors_of(name):
                self.backend.delete(self._key(name))

    def move(self, name: str, target: "Folder") -> None:
        """Replaces the target's file of that name. Both folders are on a disk, or in one bucket."""
        with self._errors_of(name):
            moved = self.backend.move(self._key(name), target._key(name))
        if not moved:
            target.write_stream(name, self.stream(name))
            self.delete([name])

    def tidy(self) -> None:
        """Removes half-written files and empty folders, which a bucket does not have."""
        if self.path:
            with _as_stage_errors(self.uri, None):
                atomic_files.tidy(self.path)

    def check_writable(self) -> None:
        """Raises unless files can be written and deleted here. Nothing is left behind."""
        with _as_stage_errors(f"{self.uri} cannot be written", self._connection):
            self.backend.check_writable(self.prefix)

    @property
    def _connection(self) -> Connection | None:
        return self.backend.connection if isinstance(self.backend, Bucket) else None

    @property
    def _bucket(self) -> BucketAddress | None:
        return self._connection.address if self._connection else None

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}".lstrip("/")

    def _errors_of(self, name: str) -> AbstractContextManager[None]:
        return _as_stage_errors(f"{self.uri}/{name}", self._connection)


@contextmanager
def _as_stage_errors(uri: str, connection: Connection | None) -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        if is_missing_file(error):
            raise
        service = connection.address.service if connection else None
        cause, text = diagnose(error, service, anonymous=bool(connection and connection.anonymous))
        raise StageError(cause, f"{uri}: {text}") from error
