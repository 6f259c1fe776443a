from tests.engine.conftest import *  # noqa: F403 - The tiers have the same fixtures.
