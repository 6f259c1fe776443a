import pytest

from tests.support.family_checks import FamilyChecks, FamilyRuns
from tests.support.modern import MODERN


@pytest.fixture(scope="module", params=MODERN)
def runs(request, tmp_path_factory):
    return FamilyRuns(request.param, tmp_path_factory.mktemp(request.param))


class TestEveryFamily(FamilyChecks):
    pass
