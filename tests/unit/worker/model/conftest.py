import pytest


@pytest.fixture
def refused(quantcal, job):
    """What `plan` says as it refuses the job with these sections."""

    def plan(**sections):
        result = quantcal("plan", job(**sections))
        assert result.exit_code == 2, result.stderr
        return result.stderr

    return plan
