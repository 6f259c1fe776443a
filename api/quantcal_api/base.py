"""The base of every API model. Its JSON has camelCase names, and it refuses unknown fields."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class ApiModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def replace(self, **fields: Any) -> Self:
        """Returns a copy with other values, which are not validated."""
        return self.model_copy(update=fields)
