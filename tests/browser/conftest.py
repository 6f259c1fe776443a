import pytest
import torch

from tests.browser.chromium import chromium

# On a busy machine, torch's threads make thousands of small operations ten times slower.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running
