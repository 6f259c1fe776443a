from functools import cache

import pytest

from tests.support.models import write_tiny_model
from tests.support.written import Written, write_checkpoint

# FP8 blocks need k_proj to have 128 rows.
MODELS = {
    "dense": ("qwen2", {"num_key_value_heads": 4, "num_hidden_layers": 1}),
    "moe": ("hy3", {"num_key_value_heads": 4}),
}


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A checkpoint of one of MODELS. Each is written once, so tests must not change it."""

    @cache
    def source(kind, dtype):
        family, settings = MODELS[kind]
        return write_tiny_model(tmp_path_factory.mktemp("source"), family, dtype=dtype, **settings)

    @cache
    def written(model, settings):
        return write_checkpoint(tmp_path_factory.mktemp("job"), model, **dict(settings))

    def get(kind, scheme, form, dtype="bfloat16", **settings) -> Written:
        settings |= {"scheme": scheme, "format": form}
        return written(source(kind, dtype), frozenset(settings.items()))

    return get
