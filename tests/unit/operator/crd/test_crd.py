"""The generated CRD. What a real API server makes of it is in the cluster tier."""

import inspect
import json
import re

import pytest

from quantcal_api import pods, schemes, spec
from quantcal_api.base import ApiModel
from quantcal_operator.crd import definition, generated_files
from quantcal_operator.crd.rules import MIRRORED
from tests.support.checkout import ROOT

SCHEMA = definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


def fields(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


def test_the_committed_crd_and_its_page_are_current():
    files = generated_files().items()
    stale = [path for path, text in files if (ROOT / path).read_text() != text]

    assert stale == [], "run `python -m quantcal_operator.crd`"


def test_every_validator_is_said_again_in_cel():
    models = {each for module in (spec, pods) for each in vars(module).values() if is_model(each)}
    for model in models:
        source = " ".join(
            inspect.getsource(validator.func)
            for validator in model.__pydantic_decorators__.model_validators.values()
        )
        source = re.sub(r'"\n +"', "", source)  # A message may go on in the next line.
        messages = [rule.message for rule in MIRRORED.get(model, [])]
        if model is spec.Quantization:  # Three checks there are several rules each.
            for message_of in (schemes.format_message, schemes.group_size_message):
                for scheme in schemes.PRESETS:
                    messages.remove(message_of(scheme))
                messages.append(message_of.__name__)
            for format_ in ("fp8", *schemes.FORMATS_WITH_SEVERAL_SCHEMES):
                messages.remove(schemes.mixing_message(format_))
            messages.append("mixing_message")

        assert source.count("raise ValueError") == len(messages), model
        assert [message for message in messages if message not in source] == []


def is_model(value):
    return isinstance(value, type) and issubclass(value, ApiModel)


@pytest.mark.parametrize("part", ["spec", "status"])
def test_kubectl_explain_has_words_for_every_field(part):
    described = fields(SCHEMA["properties"][part], part)

    assert [path for path, field in described if "description" not in field] == []


def test_the_crd_fits_the_annotation_of_a_client_side_apply():
    assert len(json.dumps(definition())) < 262_144
