import pytest

from tests.support.models import write_tiny_model


@pytest.fixture
def model(tmp_path):
    """These tests run many whole jobs, and no weight matters to them."""
    return write_tiny_model(tmp_path / "source", "qwen3", num_hidden_layers=1)
