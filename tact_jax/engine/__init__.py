"""Batched sampling and scoring, with a prefix cache for attention and recurrent layers."""
