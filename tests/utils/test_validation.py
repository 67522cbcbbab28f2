import dataclasses
import math
from pathlib import Path
from typing import Literal

import pytest
from pydantic import NonNegativeFloat, PositiveInt, StrictBool

from tact_jax.errors import UserError
from tact_jax.utils.validation import PathString, validate_fields


@dataclasses.dataclass(frozen=True)
class Config:
    count: PositiveInt | None = None
    rate: NonNegativeFloat = 1.0
    flag: StrictBool = False
    dtype: Literal["float32", "bfloat16"] = "float32"
    path: PathString = "cases.csv"
    unconstrained: int = 0

    def __post_init__(self):
        validate_fields(self)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("count", value) for value in (0, 1.0, True, "1")),
        *(("rate", value) for value in (-0.1, math.nan, math.inf, True, None)),
        ("flag", 1),
        ("dtype", "float16"),
        ("path", 5),
    ],
)
def test_error_names_field_and_value(name, value):
    with pytest.raises(UserError, match=rf"^Config\.{name} must be .*, not {value!r}\.$"):
        Config(**{name: value})


def test_only_paths_are_converted():
    config = Config(rate=8, path=Path("data/cases.csv"), unconstrained="text")
    assert repr(dataclasses.astuple(config)) == "(None, 8, False, 'float32', 'data/cases.csv', 'text')"
