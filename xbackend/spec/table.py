"""The base of every table in a job file, the value types that tables share, and how a key is described."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
ProportionBelowOne = Annotated[float, Field(ge=0, lt=1)]
#: Text that is not empty, and that a path or an environment variable can hold.
NonEmptyStr = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]

#: The key under which a field's JSON Schema stores the `if_absent` argument of `setting`.
IF_ABSENT = "if_absent"


class Table(BaseModel):
    """A frozen table that refuses unknown keys, and values of the wrong type such as a quoted number."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def setting(default: object, description: str, *, if_absent: str = "") -> Any:
    """Declare a key of a table. Like pydantic's `Field`, the result stands in for a value of the key's type.

    `description` is Markdown, with links relative to docs/. It becomes the key's row in docs/job-file.md (run
    `make docs`) and its help in editors. `if_absent` says what a job gets without the key, where `default` is None.
    """
    return Field(default=default, description=description, json_schema_extra={IF_ABSENT: if_absent})


def describe_default(field: FieldInfo) -> str:
    """Describe a key's default as Markdown: its `if_absent` text or its default value. Return "" if it has none."""
    extra = field.json_schema_extra
    if isinstance(extra, dict) and extra.get(IF_ABSENT):
        return str(extra[IF_ABSENT])

    default = field.default
    if isinstance(default, bool | int):
        return json.dumps(default)
    if isinstance(default, float):
        return f"{default:g}"
    if isinstance(default, str | list) and default:
        return f"`{json.dumps(default)}`"
    return ""
