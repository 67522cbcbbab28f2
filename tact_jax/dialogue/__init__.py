"""Scenarios, actions, environments, prompts and the rollout loop. This package imports no JAX."""
