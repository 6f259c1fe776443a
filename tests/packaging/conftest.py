"""The package as a user gets it: built, then installed outside the checkout, with no lock file."""

import shutil

import pytest

from tests.packaging.installation import Installation, run
from tests.support.checkout import ROOT, UV


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(UV, "build", "--sdist", f"--out-dir={folder}", cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(sdist, tmp_path_factory):
    """Built from the sdist, so a file that is missing there is missing here."""
    folder = tmp_path_factory.mktemp("wheel")
    run(UV, "build", "--wheel", f"--out-dir={folder}", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def installation(tmp_path):
    yield Installation(tmp_path)
    # Where uv cannot link to its cache, this is 10 GB.
    shutil.rmtree(tmp_path / "venv")
