"""The documented import path of Agent."""

from tact_jax.inference.agent import Agent

__all__ = ["Agent"]
