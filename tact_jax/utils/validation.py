"""Validates a config dataclass against the constraints in its annotations, with pydantic."""

import dataclasses
import functools
import os
import typing
from typing import Annotated, Any, Literal

import pydantic

from tact_jax.errors import UserError

# The name or path of a file, directory or model. `validate_fields` converts an os.PathLike to str.
PathString = Annotated[str, pydantic.Strict()]

_PYDANTIC_CONFIG = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


def validate_fields(config: Any) -> None:
    """Raises UserError if a field of the dataclass `config` violates its annotation.

    Only `Annotated` and `Literal` types are checked, alone or in a union: `PositiveInt | None`, for example.
    Numbers are not converted, since 8 and 8.0 hash differently in a manifest.
    """
    config_class: type = type(config)
    for name, adapter in _build_type_adapters(config_class).items():
        value = getattr(config, name)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
            object.__setattr__(config, name, value)
        try:
            adapter.validate_python(value)
        except pydantic.ValidationError as error:
            requirement = error.errors()[0]["msg"].replace("Input should", "must")
            raise UserError(f"{config_class.__name__}.{name} {requirement}, not {value!r}.") from None


@functools.cache
def _build_type_adapters(config_class: type) -> dict[str, pydantic.TypeAdapter[Any]]:
    return {
        field.name: pydantic.TypeAdapter(typing.cast(Any, field.type), config=_PYDANTIC_CONFIG)
        for field in dataclasses.fields(config_class)
        if _has_constraint(field.type)
    }


def _has_constraint(annotation: object) -> bool:
    origin = typing.get_origin(annotation)
    if origin is typing.Union:
        return any(map(_has_constraint, typing.get_args(annotation)))
    return origin in (Annotated, Literal)
