import pytest

from tests.support.jobs import write_spec
from tests.support.written import PLAIN


@pytest.fixture
def reusing(tmp_path, model):
    """Writes a job that takes its statistics from `folder`. Its output is `tmp_path`/new."""

    def write(folder, model=model, **sections):
        spec = {
            "model": {"uri": str(model)},
            "calibration": {"from": str(folder)},
            "quantization": {"scheme": "fp8-static", "kvCache": {}} | PLAIN,
            "verification": {"enabled": False},
            "output": {"uri": "new"},
        }
        return write_spec(tmp_path / "new.yaml", spec | sections)

    return write


@pytest.fixture
def refusal(quantcal):
    def run(path, command="plan"):
        result = quantcal(command, path)
        assert result.exit_code == 2, result.stderr
        return result.stderr

    return run
