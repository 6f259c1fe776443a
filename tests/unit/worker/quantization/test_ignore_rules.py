"""Ignore rules mean what Python's `re` says, and none takes long on a large model."""

import json
import re
import time

import pytest

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.quantization import ignore_rules
from quantcal_worker.quantization.ignore_rules import match_rules
from tests.support.written import PLAIN, write_checkpoint

ROUTERS = {f"model.layers.{layer}.mlp.gate" for layer in range(47)}
NAMES = sorted(ROUTERS) + [
    f"model.layers.{layer}.mlp.experts.{expert}.{leaf}_proj"
    for layer in range(47)
    for expert in range(256)
    for leaf in ("gate", "up", "down")
]


@pytest.mark.parametrize(
    "pattern",
    [
        r".*mlp\.gate$",
        r"^(?!.*experts).*",
        r".*(?<!gate)_proj$",
        r"(?i)MODEL\.layers\.(\d{1,2})\..*\.\1\.",
        r"model\.layers\.(?P<n>[0-2]|4\d)\.",
        "mlp",
    ],
)
def test_a_pattern_means_what_it_means_to_python(pattern):
    names, rule = NAMES[::11], f"re:{pattern}"
    assert match_rules([rule], names)[rule] == {name for name in names if re.match(pattern, name)}


def test_nested_repeats_are_matched_on_36000_tensors():
    rule = r"re:(.*)*\.mlp\.gate$"
    assert match_rules([rule], NAMES) == {rule: ROUTERS}


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"(.|.)*\d{9}", "takes too long"),
        (r"(.*){20}\d{9}", "takes too long"),  # Only over many names.
        ("((a{1000}){1000}){1000}", "repeat counts too large"),
        ("a{1,99999999999}", "is not a pattern"),
        ("(?R)", "is not a pattern"),
        ("(?au)", "is not a pattern"),
    ],
)
def test_a_pattern_that_would_hang_or_crash_is_refused_by_name(monkeypatch, pattern, words):
    monkeypatch.setattr(ignore_rules, "_SPARE_SECONDS", 0.05)
    start = time.process_time()
    with pytest.raises(StageError, match=words) as caught:
        match_rules(["lm_head", f"re:{pattern}"], NAMES[:2000])
    assert time.process_time() - start < 1
    assert caught.value.cause is Cause.INVALID_SPEC
    assert pattern in caught.value.message


@pytest.mark.parametrize("form", ["compressed-tensors", "fp8"])
def test_the_checkpoints_config_holds_names_and_no_pattern(tmp_path, model, form):
    settings = {
        "scheme": "fp8-dynamic",
        "format": form,
        "ignore": [r"re:(.*)*\.0\.mlp\.down_proj$"],
    }
    config = json.dumps(write_checkpoint(tmp_path, model, **settings, **PLAIN).document())
    assert '"model.layers.0.mlp.down_proj"' in config
    assert "(.*)*" not in config
