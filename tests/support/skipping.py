"""A machine may lack what a tier needs, but CI must not."""

import os

import pytest


def skip_unless_ci(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
