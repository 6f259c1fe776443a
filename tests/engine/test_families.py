"""A dense vision family, a hybrid one and a stacked one. `make test-families` runs them all."""

import pytest

from tests.support.family_checks import FamilyChecks, FamilyRuns


@pytest.fixture(scope="module", params=["gemma3", "nemotron_h", "qwen3_5_moe"])
def runs(request, tmp_path_factory):
    return FamilyRuns(request.param, tmp_path_factory.mktemp(request.param))


class TestOneOfEachKind(FamilyChecks):
    pass
