"""A folder is read while its files are still being fetched."""

import subprocess
import sys
import threading

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.storage.backend import REQUESTS_AT_ONCE
from quantcal_worker.storage.download import downloading, wait_for

WAITER = """
import pathlib, sys
from quantcal_worker.storage.download import wait_for
print("waiting", flush=True)
print(wait_for(pathlib.Path(sys.argv[1]), "late").read_text())
"""


class Line:
    """Delivers `late` only once it is opened, and then fails for each name in `broken`."""

    def __init__(self, folder, broken=()):
        self.folder, self.broken, self.opened, self.asked = folder, broken, threading.Event(), []

    def fetch(self, name):
        self.asked.append(name)
        assert not name.startswith("late") or self.opened.wait(60)
        if name in self.broken:
            raise PermissionError(name)
        (self.folder / f"part.{name}").write_text(name)
        (self.folder / f"part.{name}").rename(self.folder / name)


@pytest.mark.parametrize("breaks", [False, True])
def test_another_process_gets_a_late_file_or_learns_that_it_will_not_come(tmp_path, breaks):
    line, errors = Line(tmp_path, broken=["late"] if breaks else []), []
    try:
        with downloading(tmp_path, ["early", "late"], line.fetch):
            assert wait_for(tmp_path, "early").read_text() == "early"
            command = [sys.executable, "-c", WAITER, tmp_path]
            waiter = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            assert waiter.stdout.readline() == b"waiting\n"
            line.opened.set()
            said = waiter.communicate(timeout=60)[0].decode()
    except PermissionError as error:
        errors.append(str(error))
    assert errors == line.broken
    assert said.endswith("late has failed\n") if breaks else said == "late\n"


def test_the_error_of_a_fetch_replaces_that_of_the_reader_who_missed_the_file(tmp_path):
    line = Line(tmp_path, broken=["first"])
    with (
        pytest.raises(PermissionError, match="first"),
        downloading(tmp_path, ["first"], line.fetch),
    ):
        wait_for(tmp_path, "first")


def test_a_reader_that_fails_keeps_its_error_and_no_further_file_is_begun(tmp_path):
    line, names = Line(tmp_path), [f"late{n}" for n in range(3 * REQUESTS_AT_ONCE)]
    threading.Timer(1, line.opened.set).start()
    with pytest.raises(ZeroDivisionError), downloading(tmp_path, names, line.fetch):
        _ = 1 / 0
    assert len(line.asked) <= REQUESTS_AT_ONCE
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(line.asked)


def test_files_that_are_there_are_not_fetched_and_a_missing_one_is_not_waited_for(tmp_path):
    (tmp_path / "there").touch()
    line = Line(tmp_path)
    with downloading(tmp_path, ["there"], line.fetch), pytest.raises(StageError, match="absent"):
        wait_for(tmp_path, "absent")
    assert line.asked == []
