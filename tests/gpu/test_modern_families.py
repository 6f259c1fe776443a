"""On a GPU, vLLM has other kernels for each family, and for Qwen3.5 another class too."""

import pytest

from tests.gpu.settings import ENGINE
from tests.support.family_checks import FamilyChecks, FamilyRuns
from tests.support.modern import MODERN

# Sparse attention needs DeepGEMM, which compiles its kernels for minutes.
FAMILIES = [family for family in MODERN if family != "deepseek_v32"]


@pytest.fixture(scope="module", params=FAMILIES)
def runs(request, tmp_path_factory):
    # Marlin's kernels need a newer driver than torch's do.
    arguments = {"moe_backend": "triton_unfused" if "mxfp4" in request.param else "triton"}
    folder = tmp_path_factory.mktemp(request.param)
    return FamilyRuns(request.param, folder, engine=ENGINE, verification={"args": arguments})


class TestEveryFamily(FamilyChecks):
    pass
