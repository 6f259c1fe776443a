"""A folder on a disk."""

import errno
import os

import pytest

from quantcal_api.spec import Storage
from quantcal_worker import storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage import atomic_files, backend
from tests.unit.worker.storage.streams import breaking


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "REQUEST_BYTES", 4)
    (tmp_path / "digits").write_bytes(b"0123456789")
    return storage.Folder.open(str(tmp_path), Storage())


def test_a_file_is_read_in_bounded_requests(folder):
    assert list(folder.stream("digits")) == [b"0123", b"4567", b"89"]
    assert bytes(folder.read_range("digits", 1, 10)) == b"123456789"
    assert bytes(folder.read_range("digits", 3, 3)) == b""


def test_a_file_that_is_replaced_while_it_is_read_is_a_fault(folder):
    pieces = folder.stream("digits")
    next(pieces)
    folder.write("digits", b"abcdefghijk")
    with pytest.raises(StageError) as caught:
        next(pieces)
    assert caught.value.cause.exit_code == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("digits/a", "digits/a: a file stands where this path needs a folder"),
        ("digits/a/b", "digits/a/b: a file stands where this path needs a folder"),
        ("full", "full: a folder stands where this file belongs"),
    ],
)
def test_what_is_in_the_way_of_a_file_is_named_and_not_retried(folder, name, words):
    folder.write("full/a", b"")
    with pytest.raises(StageError, match=words) as caught:
        folder.write(name, b"x")
    assert caught.value.cause.exit_code == 2


def test_only_the_first_create_wins(folder):
    assert folder.create("claim", b"first") == b"first"
    assert folder.create("claim", b"second") == b"first"


def test_a_listing_skips_the_folders_that_a_volume_or_a_tool_adds(folder):
    for name in ("lost+found/1", ".git/HEAD", "a b/c#d/é%20.txt"):
        folder.write(name, b"")
    assert sorted(folder.files(recursive=True)) == ["a b/c#d/é%20.txt", "digits"]


def test_a_stream_is_stored_whole(folder):
    folder.write_stream("a/b", iter([b"012345", b"", memoryview(b"6789")]))
    assert folder.read("a/b") == b"0123456789"


@pytest.mark.parametrize("error", [ValueError("its own"), FileNotFoundError("a source file")])
@pytest.mark.parametrize("name", ["new", "digits"])
def test_a_stream_that_fails_changes_nothing_and_keeps_its_error(folder, tmp_path, name, error):
    with pytest.raises(type(error)) as caught:
        folder.write_stream(name, breaking(error, b"abcdef"))
    assert caught.value is error
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [
        ("digits", b"0123456789")
    ]


def test_a_volume_without_hard_links_still_lets_only_one_create_win(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert [folder.create("claim", content) for content in (b"a", b"b")] == [b"a", b"a"]


def test_a_listing_follows_links_but_not_in_circles(folder, tmp_path):
    for link, target in {"copy": "digits", "broken": "absent", "circle": "."}.items():
        (tmp_path / link).symlink_to(target)
    assert sorted(folder.files(recursive=True)) == ["copy", "digits"]


def test_a_file_uri_is_a_local_path(folder, tmp_path):
    folder.write("a b/c", b"x")
    assert storage.Folder.open((tmp_path / "a b").as_uri(), Storage()).read("c") == b"x"


def test_an_output_that_cannot_rename_is_refused_by_prepare(quantcal, job, tmp_path, monkeypatch):
    def as_mountpoint_for_s3(path, target):
        raise OSError(errno.ENOSYS, "Function not implemented", str(path), None, str(target))

    path = job()
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(os, "replace", as_mountpoint_for_s3)
    result = quantcal("prepare", path)
    assert result.exit_code == 2
    assert "cannot rename a file" in result.stderr
    assert "s3://BUCKET/PATH" in result.stderr
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("write", [atomic_files.write_small, atomic_files.create])
def test_a_small_file_reaches_the_disk_before_it_has_its_name(tmp_path, monkeypatch, write):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, path.exists()))
    )
    write(path, b"abc")
    assert synced == [(3, False)]
