"""Identifies a local or remote model without loading its weights."""

from tact_jax.inference.endpoint import Endpoint, parse_model_name
from tact_jax.runs.agents import AgentCheckpoint

type ModelSpec = AgentCheckpoint | Endpoint


def find_model(name: str | Endpoint, step: int | str | None = None, base: str | None = None) -> ModelSpec:
    """Resolves an Endpoint, `MODEL@URL`, or the name of a run, export, adapter or model. Raises UserError.

    `step` selects a run's checkpoint. `base` overrides the location of the model under a run or an adapter.
    """
    name = parse_model_name(name)
    if isinstance(name, Endpoint):
        return name
    return AgentCheckpoint.from_name(name, step, base)


def get_model_name(spec: ModelSpec) -> str:
    """Returns the name of the endpoint's model or of the base checkpoint, for display."""
    return spec.model if isinstance(spec, Endpoint) else spec.base.checkpoint.short_name
