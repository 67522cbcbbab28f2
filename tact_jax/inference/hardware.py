"""The device settings of a ModelPool."""

import dataclasses
from typing import Literal

from pydantic import PositiveInt

from tact_jax.engine.settings import EngineConfig
from tact_jax.model.sharding import MeshConfig
from tact_jax.utils.validation import validate_fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """How local models are loaded and batched."""

    dtype: Literal["float32", "bfloat16"] | None = None  # None: float32 on a CPU, else bfloat16.
    max_context: PositiveInt = 40960  # The model's own limit applies if it is lower.
    mesh: MeshConfig = MeshConfig()
    engine: EngineConfig = EngineConfig()
    dialogues_in_flight: PositiveInt | None = None  # For each data replica. None: as many as the caches hold.

    def __post_init__(self) -> None:
        validate_fields(self)
