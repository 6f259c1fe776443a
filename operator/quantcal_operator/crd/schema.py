"""Rewrites pydantic's JSON Schema as the structural OpenAPI schema that a CRD must have."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from quantcal_api.base import ApiModel
from quantcal_operator.crd.rules import rules_for

Schema = dict[str, Any]

_INT_OR_STRING = [{"type": "integer"}, {"type": "string"}]


def schema_of(model: type[ApiModel]) -> Schema:
    schema = model.model_json_schema(schema_generator=_WithRules)
    return _structural(schema, definitions=schema.pop("$defs", {}))


def default_of(value: ApiModel) -> Any:
    return _without_blanks(value.model_dump(mode="json"))


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        if rules := rules_for(schema["cls"]):
            generated["x-kubernetes-validations"] = [rule._asdict() for rule in rules]
        return generated


def _structural(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    node = _inline(schema, definitions)
    node.pop("title", None)

    if "const" in node:
        node["enum"] = [node.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound], node[exclusive] = node[exclusive], True
    if (default := _without_blanks(node.pop("default", None))) is not None:
        node["default"] = default
    if node.get("anyOf") == _INT_OR_STRING:
        node["x-kubernetes-int-or-string"] = True

    # `false` needs no counterpart: the API server refuses or drops unknown fields by itself.
    others = node.pop("additionalProperties", False)
    if others is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        node["additionalProperties"] = _structural(others, definitions)
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if fields := node.pop("properties", None):
        node["properties"] = {name: _structural(each, definitions) for name, each in fields.items()}
    return node


def _inline(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Resolves a reference, and `X | None` to X, since an absent field stands for None."""
    node = dict(schema)
    if {"type": "null"} in node.get("anyOf", ()):
        (only,) = (choice for choice in node.pop("anyOf") if choice != {"type": "null"})
        node = only | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    return node


def _without_blanks(default: Any) -> Any:
    """Drops the nulls from a default, since Kubernetes refuses them, and whatever is empty."""
    if isinstance(default, dict):
        kept = {key: _without_blanks(value) for key, value in default.items()}
        return {key: value for key, value in kept.items() if value is not None} or None
    return None if default == [] else default
