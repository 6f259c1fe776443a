import pytest

from quantcal_api.spec import Storage
from quantcal_worker import storage
from quantcal_worker.errors import StageError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_REQUEST_BYTES", 4)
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


def test_only_the_first_create_wins(folder):
    assert folder.create("claim", b"first") == b"first"
    assert folder.create("claim", b"second") == b"first"


def test_a_listing_skips_the_folders_that_a_volume_or_a_tool_adds(folder):
    for name in ("lost+found/1", ".git/HEAD", "a b/c#d/é%20.txt"):
        folder.write(name, b"")
    assert sorted(folder.files(recursive=True)) == ["a b/c#d/é%20.txt", "digits"]
