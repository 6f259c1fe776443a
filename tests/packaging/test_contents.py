import tarfile
import tomllib
import zipfile

import pytest
import yaml

from tests.packaging.installation import run
from tests.support.checkout import ROOT

PACKAGES = ["api/quantcal_api", "operator/quantcal_operator", "worker/quantcal_worker"]


@pytest.fixture(scope="module")
def sources():
    tracked = set(run("git", "ls-files", *PACKAGES, cwd=ROOT).stdout.splitlines())
    assert "worker/quantcal_worker/report/templates/page.html" in tracked
    return tracked


def test_the_wheel_holds_the_tracked_files_of_the_packages_and_the_licence(wheel, sources):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}

    assert names - metadata == {name.partition("/")[2] for name in sources}
    assert any(name.endswith("/LICENSE") for name in metadata)


def test_the_sdist_holds_only_what_builds_the_wheel(sdist, sources):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}

    assert names - sources == {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


def test_the_chart_asks_for_images_of_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "helm/quantcal/Chart.yaml").read_text())

    assert chart["version"] == chart["appVersion"] == version
